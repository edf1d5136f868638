#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

// Pointers to flags are to mapped host memory, and sizes are multiples of four bytes. Each launch
// returns its own status and leaves an earlier error of the thread in place.
namespace millpond::gpu {

cudaError_t launch_write(cudaStream_t stream, void* pointer, std::size_t bytes, std::uint32_t seed);

/// Stores `seed` in `*failed_seed` unless the memory holds the pattern of that seed.
cudaError_t launch_check(cudaStream_t stream, const void* pointer, std::size_t bytes,
                         std::uint32_t seed, volatile std::uint32_t* failed_seed);

/// Spins until `*open` is set or the time is up, and then sets it.
cudaError_t launch_wait(cudaStream_t stream, volatile std::uint32_t* open,
                        std::uint64_t nanoseconds);

/// Sorts `count` descending numbers with Thrust, which throws on any error left in the runtime.
bool thrust_sorts(int count);

}  // namespace millpond::gpu
