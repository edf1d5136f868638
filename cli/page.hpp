#pragma once

#include <string>

#include "trace/summary.hpp"

namespace millpond::cli {

/// One HTML file that needs nothing else. The summary must have its timeline.
[[nodiscard]] std::string make_page(const std::string& trace_name, const trace::summary& summary);

}  // namespace millpond::cli
