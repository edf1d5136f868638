#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <memory>

#include "heap/range.hpp"
#include "heap/size_classes.hpp"
#include "support/relaxed.hpp"

namespace millpond {

/// All that the warm path needs of a block, so that it never reads the heap.
struct block {
  static constexpr std::size_t max_bytes = std::size_t{0xffff'ffff} * unit_bytes;
  static constexpr std::size_t max_excess = (std::size_t{1} << 20) - 1;
  static constexpr std::uint64_t key_mask = (std::uint64_t{1} << 42) - 1;

  [[nodiscard]] std::uintptr_t address() const noexcept { return std::uintptr_t{key} * unit_bytes; }
  [[nodiscard]] std::size_t bytes() const noexcept { return std::size_t{units} * unit_bytes; }

  /// The address in units; 0 marks an empty place in the table.
  std::uint64_t key : 42;
  /// Whether it lies in the large zone's pages.
  std::uint64_t coarse : 1;
  /// Whether it has been freed into a cache.
  std::uint64_t cached : 1;
  /// Its bytes beyond those requested.
  std::uint64_t excess : 20;
  std::uint32_t units;
  range_id range;
};
static_assert(sizeof(block) == 16);

/// Blocks by address, with linear probing. It is not thread-safe, but for `prefetch`.
class block_table {
 public:
  block_table() { rebuild(least_places); }

  [[nodiscard]] std::size_t size() const noexcept { return size_; }

  /// Null for any address that doesn't start a block. Valid until the table changes.
  [[nodiscard]] block* find(std::uintptr_t address) noexcept {
    for (std::size_t place = home_of(address / unit_bytes);; place = (place + 1) & mask_) {
      block& each = places_[place];
      if (each.address() == address) [[likely]] {
        return &each;
      }
      if (each.key == 0) return nullptr;
    }
  }

  /// Starts to load the place of `address`. It is harmless if the table moves meanwhile.
  void prefetch(std::uintptr_t address) const noexcept {
    const std::uintptr_t place = base_ + home_of(address / unit_bytes) * sizeof(block);
    __builtin_prefetch(reinterpret_cast<const void*>(place), 1);
  }

  /// Makes sure that there is room for one more.
  void prepare() {
    if (size_ >= most_) [[unlikely]] {
      rebuild(2 * (mask_ + 1));
    }
  }

  /// After `prepare`.
  block& insert(const block& added) noexcept {
    std::size_t place = home_of(added.key);
    while (places_[place].key != 0) place = (place + 1) & mask_;
    ++size_;
    return places_[place] = added;
  }

  void erase(block& erased) noexcept {
    auto hole = static_cast<std::size_t>(&erased - places_.get());
    for (std::size_t next = (hole + 1) & mask_; places_[next].key != 0; next = (next + 1) & mask_) {
      if (((next - home_of(places_[next].key)) & mask_) >= ((next - hole) & mask_)) {
        places_[hole] = places_[next];
        hole = next;
      }
    }
    places_[hole] = {};
    --size_;
  }

  template <class Visit>
  void for_each(Visit visit) const {
    for (std::size_t place = 0; place <= mask_; ++place) {
      if (places_[place].key != 0) visit(places_[place]);
    }
  }

  /// Gives back the host memory of a table that is mostly empty.
  void shrink();

 private:
  static constexpr std::size_t least_places = 64;

  struct free_memory {
    void operator()(block* places) const noexcept { std::free(places); }
  };

  [[nodiscard]] std::size_t home_of(std::uint64_t key) const noexcept {
    constexpr std::uint64_t golden_ratio = 0x9e37'79b9'7f4a'7c15;
    return key * golden_ratio >> shift_;
  }

  void rebuild(std::size_t places);

  std::unique_ptr<block[], free_memory> places_;
  std::size_t mask_ = 0;
  relaxed<unsigned> shift_;
  relaxed<std::uintptr_t> base_;
  std::size_t size_ = 0;
  std::size_t most_ = 0;
};

}  // namespace millpond
