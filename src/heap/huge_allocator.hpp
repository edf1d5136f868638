#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>
#include <new>

#include "support/bytes.hpp"

namespace millpond {

/// For tables that are read at random: without huge pages, each look into a large one would also
/// miss the TLB. Large ones are mapped directly, so that an outgrown one goes back to the system.
template <class T>
struct huge_allocator {
  using value_type = T;

  huge_allocator() = default;
  template <class Other>
  explicit huge_allocator(const huge_allocator<Other>& /*other*/) noexcept {}

  [[nodiscard]] T* allocate(std::size_t count) {
    if (count * sizeof(T) < huge_page) {
      return static_cast<T*>(operator new(count * sizeof(T), cache_line));
    }
    const std::size_t bytes = round_up(count * sizeof(T), huge_page);
    void* const mapped = mmap(nullptr, bytes + huge_page, PROT_READ | PROT_WRITE,
                              MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED) throw std::bad_alloc{};
    auto* const start = static_cast<char*>(mapped);
    const std::size_t lead = -reinterpret_cast<std::uintptr_t>(start) % huge_page;
    // If any of these fails, the cost is only speed or unused addresses.
    if (lead != 0) static_cast<void>(munmap(start, lead));
    static_cast<void>(munmap(start + lead + bytes, huge_page - lead));
    static_cast<void>(madvise(start + lead, bytes, MADV_HUGEPAGE));
    return reinterpret_cast<T*>(start + lead);
  }

  void deallocate(T* table, std::size_t count) noexcept {
    if (count * sizeof(T) < huge_page) return operator delete(table, cache_line);
    static_cast<void>(munmap(table, round_up(count * sizeof(T), huge_page)));
  }

  friend bool operator==(const huge_allocator&, const huge_allocator&) = default;

 private:
  static constexpr std::size_t huge_page = 2 * mib;
  static constexpr std::align_val_t cache_line{64};
};

}  // namespace millpond
