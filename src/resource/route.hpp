#pragma once

#include <cstddef>
#include <optional>

#include <millpond/detail/erased_resource.hpp>

namespace millpond::detail {

// An empty stream stands for the synchronous pair, so that one function can forward both pairs.

inline void* allocate_from(erased_resource& resource, std::optional<stream_ref> stream,
                           std::size_t bytes, std::size_t alignment) {
  return stream ? resource.allocate(*stream, bytes, alignment)
                : resource.allocate_sync(bytes, alignment);
}

inline void deallocate_to(erased_resource& resource, std::optional<stream_ref> stream,
                          void* pointer, std::size_t bytes, std::size_t alignment) noexcept {
  stream ? resource.deallocate(*stream, pointer, bytes, alignment)
         : resource.deallocate_sync(pointer, bytes, alignment);
}

}  // namespace millpond::detail
