#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "driver/memory.hpp"

// The driver's own stream-ordered pools.
namespace millpond::driver {

using shared_memory_pool = std::shared_ptr<CUmemPoolHandle_st>;

/// A pool that still holds memory at its end is destroyed at the end of a later one.
[[nodiscard]] shared_memory_pool make_memory_pool(device_id device, std::size_t release_threshold);
[[nodiscard]] CUmemoryPool default_memory_pool(device_id device);
/// That of `cuMemAllocAsync`. A program may have set its own.
[[nodiscard]] CUmemoryPool current_memory_pool(device_id device);

// These need a `call_scope`.

/// Throws `refusal` for a lack of memory.
[[nodiscard]] std::uintptr_t allocate_async(CUmemoryPool pool, std::size_t bytes, CUstream stream);
void deallocate_async(std::uintptr_t address, CUstream stream);
void trim(CUmemoryPool pool, std::size_t keep);

}  // namespace millpond::driver
