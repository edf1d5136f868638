// A call that its stream's cache can answer. No step is inlined into the one before it, which
// would then have to save registers for it.

#include "pool/pool.hpp"

namespace millpond {

[[gnu::hot, gnu::noinline]] void* pool::allocate_by_id(CUstream stream, std::size_t bytes,
                                                       std::size_t alignment, lane* guess) {
  lane* const own = enter(stream, guess);
  if (own == nullptr) [[unlikely]] {
    return allocate_in_capture(stream, bytes, alignment);
  }
  return allocate_in(*own, bytes, alignment);
}

[[gnu::hot, gnu::noinline]] void* pool::allocate_in(lane& own, std::size_t bytes,
                                                    std::size_t alignment) {
  const need wanted{bytes, alignment};
  if (wanted.where() == zone::large) return allocate_large_in(own, bytes, alignment);
  const std::uintptr_t address = own.reuse_small(wanted, stock_.budget.per_lane());
  if (address == 0) [[unlikely]] {
    return allocate_from_heap(own, bytes, alignment, true);
  }
  own.lock.unlock();
  return reinterpret_cast<void*>(address);
}

[[gnu::hot, gnu::noinline]] void* pool::allocate_large_in(lane& own, std::size_t bytes,
                                                          std::size_t alignment) {
  const std::uintptr_t address = own.reuse_large({bytes, alignment});
  if (address == 0) return allocate_from_heap(own, bytes, alignment, true);
  own.lock.unlock();
  return reinterpret_cast<void*>(address);
}

[[gnu::hot, gnu::noinline]] void pool::free_by_id(CUstream stream, std::uintptr_t address,
                                                  lane* guess) noexcept {
  lane* own = nullptr;
  try {
    own = enter(stream, guess);
    if (own == nullptr) [[unlikely]] {
      return free_tracked(stream, address);
    }
  } catch (...) {
    return free_unordered(stream, address);
  }
  free_in(*own, address);
}

[[gnu::hot, gnu::noinline]] void pool::free_in(lane& own, std::uintptr_t address) noexcept {
  block* const freed = own.find_live(address);
  if (freed == nullptr || !own.can_cache(*freed)) [[unlikely]] {
    return free_slowly(own, address);
  }
  if (own.cache(*freed, stock_.budget.per_lane())) [[unlikely]] {
    return settle(own);
  }
  own.lock.unlock();
}

}  // namespace millpond
