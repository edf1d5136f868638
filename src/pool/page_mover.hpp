#pragma once

#include <list>
#include <map>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "driver/memory.hpp"
#include "heap/heap.hpp"
#include "order/hold.hpp"
#include "pool/footprint.hpp"
#include "pool/need.hpp"

namespace millpond {

/// A page, mapped at its home: the address that the heap knows it by.
struct home_page {
  driver::page memory;
  driver::mapping mapping;
  zone home;
};

using page_map = std::map<std::uintptr_t, home_page>;

/// Makes one block of free runs that lie apart, by mapping their pages side by side at a second
/// address: a view. The pages stay mapped at home too, so nothing waits for work that uses them.
///
/// A view outlives its block, since a program's next step usually leaves the same holes.
/// Every call needs the pool's lock.
class page_mover {
 public:
  struct alias {
    std::uintptr_t home;
    driver::mapping mapping;
  };
  struct view {
    driver::reservation addresses;
    /// Side by side from the start; no page twice.
    std::vector<alias> pages;
    std::size_t blocks = 0;
    hold past_uses;
    std::uint64_t last_used = 0;
  };

  /// The home ranges of a block. Only the first starts inside a page, and only the last ends in
  /// one.
  struct layout {
    std::vector<extent> pieces;
    /// Where an existing view has them in this order.
    view* in = nullptr;
    std::uintptr_t address = 0;
    /// What the runs were short of.
    std::size_t missing_bytes = 0;
  };

  page_mover(heap& ranges, footprint& budget, const page_map& pages, CUcontext context,
             const std::vector<device_id>& readers, std::size_t granularity)
      : ranges_{ranges},
        footprint_{budget},
        pages_{pages},
        context_{context},
        readers_{readers},
        granularity_{granularity} {}

  [[nodiscard]] bool has_blocks() const noexcept { return !stitched_.empty(); }

  /// A place in an existing view. `runs` are sorted by address.
  [[nodiscard]] std::optional<layout> find_view(const need& wanted, std::span<const extent> runs);

  /// The way to make the block of the runs that maps the fewest pages.
  [[nodiscard]] layout plan(const need& wanted, std::span<const extent> runs) const;

  /// Takes the pieces from the heap, and returns the block's address and the range that stands for
  /// it. If it throws, `driver::refusal` too, nothing is taken.
  std::pair<std::uintptr_t, range_id> build(const need& wanted, layout chosen);

  /// Gives the pieces of a stitched block to `owner`. Its view stays until `last_use` has ended.
  template <class... Use>
  void dissolve(range_id block, owner_id owner, fence_number fence, const Use&... last_use) {
    const auto found = stitched_.find(block);
    (found->second.in->past_uses.add(last_use), ...);
    --found->second.in->blocks;
    ranges_.set_stitched(block, false);
    for (const range_id piece : found->second.pieces) ranges_.give(piece, owner, fence);
    stitched_.erase(found);
  }

  // These need a `driver::call_scope`.
  /// Unmaps a page that no work uses from every view.
  void forget_page(std::uintptr_t home);
  void drop_empty_views();
  void grant_access(device_id peer) const;

 private:
  struct stitched_block {
    view* in;
    std::vector<range_id> pieces;
  };

  [[nodiscard]] std::optional<layout> find_in(view& candidate, const need& wanted,
                                              std::span<const extent> runs) const;
  void map_view(const need& wanted, layout& chosen);
  void evict();

  heap& ranges_;
  footprint& footprint_;
  const page_map& pages_;
  CUcontext context_;
  const std::vector<device_id>& readers_;
  std::size_t granularity_;
  /// The oldest first, so that a request gets the same one in each round of a loop.
  std::list<view> views_;
  std::unordered_map<range_id, stitched_block> stitched_;
  std::uint64_t clock_ = 0;
};

}  // namespace millpond
