#pragma once

#include <string>

#include "trace/summary.hpp"

namespace millpond::cli {

/// Counter tracks of the live and held bytes, and an instant for each failure, in the Trace Event
/// JSON that Perfetto and chrome://tracing open. The summary must have its timeline.
[[nodiscard]] std::string make_perfetto_tracks(const trace::summary& summary);

}  // namespace millpond::cli
