#pragma once

#include "console.hpp"
#include "trace_file.hpp"

namespace millpond::cli {

struct fit_arguments {
  trace_arguments source;
  bool skip_failures = false;
  bool json = false;
};

/// `millpond fit`. It always runs on the simulator.
exit_code run_fit(const fit_arguments& arguments);

}  // namespace millpond::cli
