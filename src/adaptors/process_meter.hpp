#pragma once

#include <atomic>
#include <cstddef>

// Feeds the scopes that count the whole process. While none is open, it costs one load.
namespace millpond::process_meter {

[[gnu::visibility("hidden")]] extern std::atomic<std::size_t> open_scopes;

void count(std::size_t bytes, bool allocation) noexcept;

inline bool is_on() noexcept { return open_scopes.load(std::memory_order_relaxed) != 0; }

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
