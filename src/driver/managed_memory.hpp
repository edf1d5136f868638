#pragma once

#include <cstddef>

#include "driver/memory.hpp"

// All of these need a `call_scope`.
namespace millpond::driver {

/// `cuMemAllocManaged`, for `deallocate` to free. Throws `refusal` for a lack of memory.
[[nodiscard]] std::uintptr_t allocate_managed(std::size_t bytes);

/// False also for memory that the driver doesn't know.
[[nodiscard]] bool is_managed(const void* pointer);

/// Starts to move managed memory to the device. It is only a hint, so it does nothing for other
/// memory, on a capturing stream, and where the device can't prefetch.
void prefetch(const void* pointer, std::size_t bytes, device_id device, CUstream stream);

}  // namespace millpond::driver
