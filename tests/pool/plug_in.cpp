// Built twice, as two libraries that share nothing but millpond.

#include <cstddef>

#include <millpond/default_pool.hpp>

extern "C" {

[[gnu::visibility("default")]] void plug_in_set_default(const millpond::device_pool* pool) {
  millpond::set_default_pool(*pool);
}

[[gnu::visibility("default")]] void* plug_in_allocate(std::size_t bytes) {
  return millpond::default_pool().allocate_sync(bytes);
}
}
