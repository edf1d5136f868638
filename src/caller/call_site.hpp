#pragma once

#include <millpond/recording_adaptor.hpp>

#include "caller/label.hpp"

namespace millpond {

/// Up to four frames, the innermost first, joined by " < ".
using call_site = label;

[[nodiscard]] const call_site* find_site(call_sites kind) noexcept;

/// Where the calling thread is, or null. Call it under no lock: it may take the loader's, and for
/// `python` the GIL.
[[nodiscard]] inline const call_site* capture_site(call_sites kind) noexcept {
  return kind == call_sites::none ? nullptr : find_site(kind);
}

}  // namespace millpond
