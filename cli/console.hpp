#pragma once

#include <string_view>

namespace millpond::cli {

enum class exit_code {
  success = 0,
  out_of_memory = 1,
  /// A flag, a setting or a trace is wrong, or there is no GPU to run on. A subcommand may also
  /// throw `std::invalid_argument` for this.
  bad_input = 2,
  /// The driver, the host or millpond itself failed.
  fault = 3,
};

/// Each writes one line to standard error, with control characters escaped.
void print_error(std::string_view message);
void print_warning(std::string_view message);

/// Writes one line of a two-column summary to standard output, with control characters escaped.
void print_field(std::string_view name, std::string_view value);

}  // namespace millpond::cli
