#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

#include "heap/range.hpp"
#include "heap/size_classes.hpp"

namespace millpond {

/// One stream's freed blocks by size, the newest first. It is not thread-safe.
class block_cache {
 public:
  struct item {
    std::uintptr_t address;
    fence_number fence;
    std::uint32_t units;
    std::uint32_t next;
  };

  [[nodiscard]] std::size_t size() const noexcept { return size_; }

  /// Fences never fall from one call to the next. If it throws, nothing has changed.
  void push(std::uintptr_t address, std::uint32_t units, fence_number fence) {
    if (spares_ == 0) [[unlikely]] {
      add_spares();
    }
    const std::uint32_t index = spares_;
    const std::size_t size = classes::of(units);
    spares_ = items_[index].next;
    items_[index] = {address, fence, units, heads_[size]};
    heads_[size] = index;
    used_.mark_used(size);
    ++size_;
  }

  /// An aligned block of `units`, or of more if `accepts(more)`; or null. It is valid until the
  /// next `push`.
  template <class Accepts>
  const item* pop(std::size_t units, std::size_t alignment, Accepts accepts) noexcept {
    std::size_t size = classes::of(units);
    std::uint32_t index = heads_[size];
    if (items_[index].units != units) {
      size = used_.next_used(size + (items_[index].units < units ? 1 : 0));
      index = heads_[size];
      if (index == 0 || !accepts(items_[index].units - units)) return nullptr;
    }
    item& found = items_[index];
    if ((found.address & (alignment - 1)) != 0) return nullptr;
    heads_[size] = found.next;
    used_.mark_unused_if(found.next == 0, size);
    recycle(index);
    return &found;
  }

  /// Removes each block of `least_units`, which starts a class, or more whose fence is before
  /// `open`, and then shows it to the visitor.
  template <class Visit>
  void drain(std::size_t least_units, fence_number open, Visit visit) {
    for (std::size_t size = used_.next_used(classes::of(least_units)); size != classes::none;
         size = used_.next_used(size + 1)) {
      std::uint32_t* link = &heads_[size];
      while (*link != 0 && items_[*link].fence >= open) link = &items_[*link].next;
      while (*link != 0) {
        const std::uint32_t index = *link;
        *link = items_[index].next;
        used_.mark_unused_if(heads_[size] == 0, size);
        recycle(index);
        visit(items_[index]);
      }
    }
  }

  template <class Visit>
  void for_each(Visit visit) const {
    for (std::size_t size = used_.next_used(0); size != classes::none;
         size = used_.next_used(size + 1)) {
      for (std::uint32_t index = heads_[size]; index != 0; index = items_[index].next) {
        visit(items_[index]);
      }
    }
  }

 private:
  using classes = size_classes<6, 32>;

  void recycle(std::uint32_t index) noexcept {
    items_[index].next = spares_;
    spares_ = index;
    --size_;
  }

  [[gnu::noinline]] void add_spares() {
    const std::size_t old_size = items_.size();
    items_.resize(std::max<std::size_t>(32, 2 * old_size));
    for (std::size_t index = items_.size(); index-- > old_size;) {
      items_[index].next = spares_;
      spares_ = static_cast<std::uint32_t>(index);
    }
  }

  /// The first ends every list. It has no units, so it fits no request.
  std::vector<item> items_{item{}};
  std::uint32_t spares_ = 0;
  std::uint32_t size_ = 0;
  classes used_;
  std::array<std::uint32_t, classes::count + 1> heads_{};
};

}  // namespace millpond
