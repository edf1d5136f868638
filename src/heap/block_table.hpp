#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "heap/huge_allocator.hpp"
#include "heap/range.hpp"
#include "heap/size_classes.hpp"
#include "support/relaxed.hpp"

namespace millpond {

/// All that the warm path needs of a block, so that it never reads the heap.
class block {
 public:
  static constexpr std::size_t max_bytes = std::size_t{0xffff'ffff} * unit_bytes;

  /// Marks an empty place in the table.
  block() = default;
  /// `bytes` is less than 1 MiB above `requested`, and `address` is below 2^50.
  block(std::uintptr_t address, std::size_t bytes, std::size_t requested, bool coarse,
        range_id taken) noexcept
      : units{static_cast<std::uint32_t>(bytes / unit_bytes)},
        range{taken},
        word_{address / unit_bytes << key_shift | (coarse ? coarse_bit : 0) | (bytes - requested)} {
  }

  [[nodiscard]] std::uintptr_t address() const noexcept {
    return (word_ >> key_shift) * unit_bytes;
  }
  [[nodiscard]] std::size_t bytes() const noexcept { return std::size_t{units} * unit_bytes; }
  [[nodiscard]] std::size_t excess() const noexcept { return word_ & (cached_bit - 1); }
  [[nodiscard]] std::size_t requested() const noexcept { return bytes() - excess(); }
  [[nodiscard]] bool is_empty() const noexcept { return word_ == 0; }
  /// Whether it lies in the large zone's pages.
  [[nodiscard]] bool is_coarse() const noexcept { return (word_ & coarse_bit) != 0; }
  /// Whether it has been freed into a cache.
  [[nodiscard]] bool is_cached() const noexcept { return (word_ & cached_bit) != 0; }

  void set_cached() noexcept { revive(cached_bit); }
  void revive(std::size_t excess) noexcept { word_ = (word_ & ~(coarse_bit - 1)) | excess; }

  std::uint32_t units = 0;
  range_id range = range_id::none;

 private:
  // Not bit-fields, whose partial stores stall the load that follows.
  static constexpr std::uint64_t cached_bit = std::uint64_t{1} << 20;
  static constexpr std::uint64_t coarse_bit = std::uint64_t{1} << 21;
  static constexpr unsigned key_shift = 22;

  std::uint64_t word_ = 0;
};
static_assert(sizeof(block) == 16);

/// Blocks by address, with linear probing. It is not thread-safe, but for `prefetch`.
class block_table {
 public:
  block_table() { rebuild(least_places); }

  [[nodiscard]] std::size_t size() const noexcept { return size_; }

  /// Null for any address that doesn't start a block. Valid until the table changes.
  [[nodiscard]] block* find(std::uintptr_t address) noexcept {
    for (std::size_t place = home_of(address);; place = (place + 1) & mask_) {
      block& each = places_[place];
      if (each.address() == address) [[likely]] {
        return &each;
      }
      if (each.is_empty()) return nullptr;
    }
  }

  [[nodiscard]] std::uint32_t place_of(const block& entry) const noexcept {
    return static_cast<std::uint32_t>(&entry - places_.data());
  }

  /// A block that is known to be there, and is usually still at the place it had.
  [[nodiscard, gnu::always_inline]] block& at(std::uintptr_t address,
                                              std::uint32_t last_place) noexcept {
    block& likely = places_[last_place & mask_];
    if (likely.address() == address) [[likely]] {
      return likely;
    }
    return *find(address);
  }

  /// Starts to load the place of `address`. It is harmless if the table moves meanwhile.
  void prefetch(std::uintptr_t address) const noexcept {
    const std::uintptr_t place = base_ + home_of(address) * sizeof(block);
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
    std::size_t place = home_of(added.address());
    while (!places_[place].is_empty()) place = (place + 1) & mask_;
    ++size_;
    return places_[place] = added;
  }

  void erase(block& erased) noexcept {
    auto hole = static_cast<std::size_t>(&erased - places_.data());
    for (std::size_t next = (hole + 1) & mask_; !places_[next].is_empty();
         next = (next + 1) & mask_) {
      if (((next - home_of(places_[next].address())) & mask_) >= ((next - hole) & mask_)) {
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
      if (!places_[place].is_empty()) visit(places_[place]);
    }
  }

  /// Gives back the host memory of a table that is mostly empty.
  void shrink();

 private:
  static constexpr std::size_t least_places = 64;

  [[nodiscard]] std::size_t home_of(std::uintptr_t address) const noexcept {
    constexpr std::uint64_t golden_ratio = 0x9e37'79b9'7f4a'7c15;
    return address * (golden_ratio / unit_bytes) >> shift_;
  }

  void rebuild(std::size_t places);

  std::vector<block, huge_allocator<block>> places_;
  std::size_t mask_ = 0;
  relaxed<unsigned> shift_;
  relaxed<std::uintptr_t> base_;
  std::size_t size_ = 0;
  std::size_t most_ = 0;
};

}  // namespace millpond
