#pragma once

#include <atomic>
#include <cstddef>

// Feeds the scopes that count the whole process. While none is open, it costs one load.
namespace millpond::process_meter {

/// The open scopes, and above them, in units of `one_detour`, the detours.
[[gnu::visibility("hidden")]] extern std::atomic<std::size_t> watchers;
inline constexpr std::size_t one_detour = std::size_t{1} << 32;

void count(std::size_t bytes, bool allocation) noexcept;

inline bool is_on() noexcept { return watchers.load(std::memory_order_relaxed) % one_detour != 0; }

/// Whether a scope is open or a detour lives: one test keeps both off a device pool's warm path.
inline bool is_watched() noexcept { return watchers.load(std::memory_order_relaxed) != 0; }

/// While it lives, device pools go through their layers.
struct detour {
  detour() noexcept { watchers += one_detour; }
  detour(const detour&) = delete;
  detour& operator=(const detour&) = delete;
  ~detour() { watchers -= one_detour; }
};

/// Call it once the block is made.
inline void* allocated(void* block, std::size_t bytes) noexcept {
  if (is_on() && block != nullptr) [[unlikely]] {
    count(bytes, true);
  }
  return block;
}

/// Call it before anyone else can get the block.
inline void freed(const void* block, std::size_t bytes) noexcept {
  if (is_on() && block != nullptr) [[unlikely]] {
    count(bytes, false);
  }
}

}  // namespace millpond::process_meter
