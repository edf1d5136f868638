#pragma once

#include <array>

#include <millpond/counter.hpp>

namespace millpond::detail {

/// What a pool has taken from the driver: in all, for small blocks, and for large ones.
struct page_counters {
  std::array<counter, 3> bytes;
  std::array<counter, 3> pages;
};

}  // namespace millpond::detail
