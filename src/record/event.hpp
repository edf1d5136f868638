#pragma once

#include <chrono>
#include <cstdint>

#include "caller/label.hpp"

namespace millpond::tracing {

/// The last two are no rows, but orders to the writer.
enum class action : std::uint64_t { allocate, free, failure, flush, end };

inline constexpr std::uint64_t unknown_held = (std::uint64_t{1} << 48) - 1;
inline constexpr int no_device = -1;

/// A row before it is text. It is packed to leave four bytes of a cache line.
struct event {
  std::chrono::steady_clock::time_point time;
  std::uintptr_t pointer = 0;
  std::uint64_t bytes = 0;
  std::uintptr_t stream = 0;
  const label* scope = nullptr;
  const label* site = nullptr;
  std::uint64_t held : 48 = unknown_held;
  std::int64_t device : 13 = no_device;
  action what : 3 = action::flush;
  std::uint32_t thread = 0;
};

}  // namespace millpond::tracing
