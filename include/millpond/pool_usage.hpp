#pragma once

#include <cstddef>
#include <cstdint>

namespace millpond {

/// Where a pool's memory is, at one moment.
struct pool_usage {
  /// Blocks that users have, and their bytes as requested.
  std::size_t live_blocks = 0;
  std::size_t live_bytes = 0;
  /// Taken from the driver.
  std::size_t held_bytes = 0;
  std::size_t peak_held_bytes = 0;
  /// Freed, behind a fence that has not passed.
  std::size_t pending_bytes = 0;
  /// Freed on a stream that has not been fenced since.
  std::size_t unfenced_bytes = 0;
  /// Freed, but still used by a graph.
  std::size_t graph_bytes = 0;
  /// The longest free run of addresses. A larger request can still be met by moving pages.
  std::size_t largest_free_bytes = 0;
  /// Counted since the pool was made: pages taken from the driver, pages mapped at a second
  /// address, and events recorded.
  std::uint64_t pages_created = 0;
  std::uint64_t pages_moved = 0;
  std::uint64_t fences_recorded = 0;
};

}  // namespace millpond
