#pragma once

#include "console.hpp"

namespace millpond::cli {

struct info_arguments {
  bool json = false;
};

/// `millpond info`. Having no GPU is an answer here, not a failure.
exit_code run_info(const info_arguments& arguments);

}  // namespace millpond::cli
