#pragma once

#include <cstddef>
#include <string>

#include "trace/summary.hpp"

namespace millpond::cli {

/// Writes the summary to standard output, with `top` rows in each list.
void print_summary(const std::string& trace_name, const trace::summary& summary, std::size_t top);

}  // namespace millpond::cli
