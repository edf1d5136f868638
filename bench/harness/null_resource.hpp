#pragma once

#include <cstddef>
#include <cstdint>

namespace millpond::bench {

/// An upstream that does nothing, in CCCL's spelling, so that an adaptor is all that is timed.
template <class Stream>
struct null_resource {
  static void* allocate_sync(std::size_t /*bytes*/, std::size_t alignment) {
    return reinterpret_cast<void*>(std::uintptr_t{alignment});
  }
  static void deallocate_sync(void* /*pointer*/, std::size_t /*bytes*/,
                              std::size_t /*alignment*/) noexcept {}
  static void* allocate(Stream /*stream*/, std::size_t bytes, std::size_t alignment) {
    return allocate_sync(bytes, alignment);
  }
  static void deallocate(Stream /*stream*/, void* /*pointer*/, std::size_t /*bytes*/,
                         std::size_t /*alignment*/) noexcept {}

  bool operator==(const null_resource&) const = default;
};

}  // namespace millpond::bench
