#include "heap/block_table.hpp"

#include <algorithm>
#include <bit>
#include <utility>

#include "support/bytes.hpp"

namespace millpond {

void block_table::shrink() {
  const std::size_t places = std::max(least_places, std::bit_ceil(8 * size_));
  if (places <= mask_) rebuild(places);
}

void block_table::rebuild(std::size_t places) {
  const auto old = std::exchange(places_, decltype(places_)(places));
  mask_ = places - 1;
  shift_ = static_cast<unsigned>(std::countl_zero(mask_));
  base_ = reinterpret_cast<std::uintptr_t>(places_.data());
  // A collision costs a mispredicted branch, so a table stays sparse while that is cheap.
  most_ = places * sizeof(block) <= 256 * kib ? places / 4 : places / 8 * 5;
  size_ = 0;
  for (const block& each : old) {
    if (!each.is_empty()) insert(each);
  }
}

}  // namespace millpond
