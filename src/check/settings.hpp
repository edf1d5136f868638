#pragma once

#include <cstddef>
#include <cstdlib>

#include "support/bytes.hpp"

namespace millpond::checking {

enum class mode { off, on, sanitizer };

struct settings {
  /// Whether blocks get guards and poison.
  [[nodiscard]] bool fills() const noexcept { return chosen == mode::on; }

  /// Whether blocks are named to compute-sanitizer, which sets this variable for its target.
  [[nodiscard]] bool annotates() const noexcept {
    return chosen == mode::sanitizer ||
           (chosen == mode::on && std::getenv("NV_SANITIZER_INJECTION_PORT_BASE") != nullptr);
  }

  mode chosen = mode::off;
  std::size_t quarantine_bytes = 64 * mib;
};

}  // namespace millpond::checking
