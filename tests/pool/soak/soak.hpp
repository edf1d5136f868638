#pragma once

// Sixteen threads do all that a user may to one device pool and one pinned pool. The same code runs
// on a GPU and on the simulator; only the kernels differ.

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>

#include <millpond/pool_options.hpp>
#include <millpond/stream_ref.hpp>

namespace millpond::soak {

struct block {
  void* pointer = nullptr;
  std::size_t bytes = 0;
  /// Of the pattern that was last written.
  std::uint32_t seed = 0;
};

/// Each is called with the primary context of device 0 current.
struct kernels {
  /// Returns the seed of a new pattern.
  std::function<std::uint32_t(stream_ref, block)> write;
  std::function<void(stream_ref, block)> check;
  std::function<void(stream_ref, std::chrono::microseconds)> delay;
  /// The CPU overwrites pinned memory now.
  std::function<void(block)> scribble;
};

struct outcome {
  /// How often each thing happened, a line each.
  std::string tally;
  /// Exceptions, memory that the pools kept, and things that never happened. Empty if all is well.
  std::string failures;
};

/// `MILLPOND_SOAK_SECONDS`, or `usual` where that isn't set.
[[nodiscard]] std::chrono::duration<double> length(std::chrono::duration<double> usual);

/// Runs for `time`, and then for up to 30 s more while something has yet to happen. On a hang it
/// prints where each thread is, and ends the process.
[[nodiscard]] outcome run(pool_backend backend, std::chrono::duration<double> time,
                          const kernels& device);

/// With no pool, uses more streams, events and graphs at once than `run` does. The driver keeps
/// memory for the most that it has seen.
void stretch_driver(const kernels& device);

}  // namespace millpond::soak
