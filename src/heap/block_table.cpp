#include "heap/block_table.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <new>
#include <utility>

#include "support/bytes.hpp"

namespace millpond {

void block_table::shrink() {
  const std::size_t places = std::max(least_places, std::bit_ceil(8 * size_));
  if (places <= mask_) rebuild(places);
}

void block_table::rebuild(std::size_t places) {
  constexpr std::size_t huge_page = 2 * mib;
  const std::size_t bytes = places * sizeof(block);
  void* const memory = std::aligned_alloc(bytes >= huge_page ? huge_page : 64, bytes);
  if (memory == nullptr) throw std::bad_alloc{};
  // Only advice: without huge pages, a look into a large table also misses the TLB.
  if (bytes >= huge_page) static_cast<void>(madvise(memory, bytes, MADV_HUGEPAGE));
  std::uninitialized_value_construct_n(static_cast<block*>(memory), places);

  const auto old = std::exchange(places_, decltype(places_){static_cast<block*>(memory)});
  const std::size_t old_places = old ? mask_ + 1 : 0;
  mask_ = places - 1;
  shift_ = static_cast<unsigned>(std::countl_zero(mask_));
  base_ = reinterpret_cast<std::uintptr_t>(memory);
  // A collision costs a mispredicted branch, so a table stays sparse while that is cheap.
  most_ = bytes <= 256 * kib ? places / 4 : places / 8 * 5;
  size_ = 0;
  for (std::size_t place = 0; place < old_places; ++place) {
    if (!old[place].is_empty()) insert(old[place]);
  }
}

}  // namespace millpond
