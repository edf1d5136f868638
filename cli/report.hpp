#pragma once

#include <optional>
#include <string>

#include "console.hpp"
#include "trace_file.hpp"

namespace millpond::cli {

/// The flags as they were typed.
struct report_arguments {
  trace_arguments source;
  std::optional<std::string> page;
  std::optional<std::string> perfetto;
  std::optional<std::string> top;
  bool json = false;
};

/// `millpond report`. A failure in the trace is a result here, and the exit code is 0.
exit_code run_report(const report_arguments& arguments);

}  // namespace millpond::cli
