#pragma once

#include <cstddef>
#include <cstdlib>

#include "support/bytes.hpp"

namespace millpond::checking {

enum class mode { off, on, sanitizer };

/// compute-sanitizer sets this variable for its target.
inline bool is_under_sanitizer() noexcept {
  return std::getenv("NV_SANITIZER_INJECTION_PORT_BASE") != nullptr;
}

struct settings {
  /// Whether blocks get guards and poison.
  [[nodiscard]] bool fills() const noexcept { return chosen == mode::on; }

  /// Whether blocks are named to compute-sanitizer.
  [[nodiscard]] bool annotates() const noexcept {
    return chosen == mode::sanitizer || (chosen == mode::on && is_under_sanitizer());
  }

  mode chosen = mode::off;
  std::size_t quarantine_bytes = 64 * mib;
};

}  // namespace millpond::checking
