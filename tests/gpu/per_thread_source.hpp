#pragma once

#include <cstddef>

#include <millpond/device_pool.hpp>

// Calls on the null stream from a source file built as by `--default-stream per-thread`.
namespace millpond::gpu::per_thread_source {

void* allocate(device_pool& pool, std::size_t bytes);
void deallocate(device_pool& pool, void* pointer, std::size_t bytes);

}  // namespace millpond::gpu::per_thread_source
