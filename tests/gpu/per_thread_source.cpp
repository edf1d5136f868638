#include "gpu/per_thread_source.hpp"

namespace millpond::gpu::per_thread_source {

void* allocate(device_pool& pool, std::size_t bytes) {
  return pool.allocate(stream_handle{}, bytes);
}

void deallocate(device_pool& pool, void* pointer, std::size_t bytes) {
  pool.deallocate(stream_handle{}, pointer, bytes);
}

}  // namespace millpond::gpu::per_thread_source
