#pragma once

#include <cstddef>
#include <cstdint>

#include "driver/driver.hpp"

// All need the stream's context to be current, and may be captured. Zero bytes makes no call.
namespace millpond::driver {

/// Copies between any two kinds of memory. With pageable memory it may wait for the stream.
inline void copy_async(void* target, const void* source, std::size_t bytes, CUstream stream) {
  if (bytes == 0) return;
  check(api.memcpy_async(reinterpret_cast<CUdeviceptr>(target),
                         reinterpret_cast<CUdeviceptr>(source), bytes, stream),
        "cuMemcpyAsync");
}

/// Sets every byte of device, managed or pinned memory.
inline void fill_async(void* target, unsigned char value, std::size_t bytes, CUstream stream) {
  if (bytes == 0) return;
  check(api.memset_async(reinterpret_cast<CUdeviceptr>(target), value, bytes, stream),
        "cuMemsetD8Async");
}

/// The same in pairs of bytes, from an even address.
inline void fill_pairs_async(void* target, std::uint16_t value, std::size_t pairs,
                             CUstream stream) {
  if (pairs == 0) return;
  check(api.memset_pairs_async(reinterpret_cast<CUdeviceptr>(target), value, pairs, stream),
        "cuMemsetD16Async");
}

}  // namespace millpond::driver
