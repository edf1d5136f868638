#pragma once

#include <algorithm>
#include <unordered_map>
#include <utility>
#include <vector>

#include <millpond/pool_usage.hpp>

#include "pool/backing.hpp"
#include "pool/captures.hpp"
#include "pool/lane_directory.hpp"
#include "pool/page_mover.hpp"

namespace millpond {

struct pool_settings {
  /// The default-stream handles mean this device's. Empty for host memory: then the caller's.
  std::optional<device_id> device;
  footprint_bounds bounds;
  /// Whether the CPU uses the blocks. It doesn't follow stream order, so nothing is reused before
  /// its fence has passed.
  bool host_ordered = false;
};

/// A stream whose work a block's free must cover.
struct block_user {
  friend bool operator==(const block_user&, const block_user&) = default;

  stream_name name;
  /// The stream's; it tells whose a default-stream handle is.
  CUcontext context = nullptr;
  /// The capture that it was in when it got the block, so that all its uses are in that graph.
  std::optional<std::uint64_t> got_in;
};

/// A live block that is in no lane: its free must do more than one stream's fence, or its lane
/// has been retired.
struct tracked_entry {
  block entry;
  std::vector<block_user> other_users;
  hold uses;
  /// The capture that it was allocated in, which then had the only right to it.
  std::optional<std::uint64_t> born_in;
};

/// A freed block that waits for more than one stream's fence.
struct parked_block {
  range_id range;
  std::size_t bytes;
  hold uses;
};

/// All of a pool that its streams share. A byte that it holds is in one of these places:
///
/// - a live block, in a lane or in `tracked`;
/// - a lane's cache, fenced or not;
/// - `parked`;
/// - the heap: clean, a lane's (behind one of its fences, or loose), or a capture's.
///
/// Everything needs `lock`, which comes before any lane's.
class stock {
 public:
  stock(const pool_settings& settings, const backing_factory& make_backing);

  /// The best fit among the clean ranges and those of `own`.
  [[nodiscard]] range_id best_fit(owner_id own, zone where, std::size_t bytes) const noexcept {
    const range_id clean = ranges.best_fit(owner_id::clean, where, bytes);
    const range_id owned = own != owner_id::clean ? ranges.best_fit(own, where, bytes) : clean;
    if (clean == range_id::none || owned == range_id::none) {
      return clean == range_id::none ? owned : clean;
    }
    return ranges[owned].bytes <= ranges[clean].bytes ? owned : clean;
  }

  [[nodiscard]] extent place_in(range_id free, const need& wanted) const noexcept {
    return {free, round_up(ranges[free].address, wanted.alignment), wanted.bytes};
  }

  /// The block that starts at `address` and that the taken range stands for.
  [[nodiscard]] block describe(const need& wanted, std::uintptr_t address,
                               range_id taken) const noexcept {
    const bool coarse = ranges[taken].home == zone::large || ranges[taken].stitched;
    return {address, wanted.bytes, wanted.requested, coarse, taken};
  }

  /// Frees a block's ranges. `last_use`, a ticket or a graph, is what `owner` and `fence` stand
  /// for.
  template <class... Use>
  void release(range_id block, owner_id owner, fence_number fence, const Use&... last_use) {
    if (ranges[block].stitched) return mover->dissolve(block, owner, fence, last_use...);
    ranges.give(block, owner, fence);
  }

  /// Moves the fenced blocks of a locked lane's cache to the heap: one zone's, or all.
  void flush(lane& locked, zone which, std::size_t least_bytes = 0) noexcept;
  void flush(lane& locked) noexcept;

  /// Brings the heap up to date, so that where a large block goes depends on the live blocks alone.
  /// A loop then leaves the same holes in each round, and finds its views again.
  void tidy_for_large(lane& locked);

  /// Whether a block should take the best hole of any stream, even if that means a wait. Streams
  /// that keep to their own holes leave more pages partly used, which a near limit can't afford.
  [[nodiscard]] bool must_pack(const lane& asking, const need& wanted) const noexcept {
    return budget.is_cramped() && wanted.where() == zone::large &&
           std::ranges::any_of(lanes.bound(), [&](const lane* each) {
             return each != &asking && ranges.free_bytes(each->owner) >= large_bytes;
           });
  }

  /// Flushes every lane, and first fences those that allow it.
  void flush_all();

  /// Asks how far the streams have come, and makes clean what has become so; but not the ranges of
  /// `except`, which can use them as they are. True if there was any. Ranges that the caller can't
  /// wait for are sealed.
  bool collect(const lane* except = nullptr, bool can_wait = true);

  /// Rises whenever a fence is found to have passed, or a graph to be gone.
  [[nodiscard]] std::uint64_t progress() const noexcept {
    return lanes.fences_passed() + captures.graphs_gone();
  }

  /// Waits, without the lock, for one more fence to pass. False if none is pending.
  bool await_fence(pool_lock& held);

  /// Counts a lane's live bytes towards the peak.
  void note_live(lane& each) noexcept {
    const std::size_t bytes = each.live_bytes();
    lanes_live_bytes_ += bytes - std::exchange(each.reported_bytes, bytes);
    if (lanes_live_bytes_ + tracked_bytes_ > budget.peak_live()) budget.note_live(live_bytes());
  }
  std::size_t live_bytes() noexcept;

  /// The stream's lane, which is made if it has none.
  lane& lane_of(stream_id id, CUstream handle);
  /// A lane that nobody can fence: only synchronising the context makes its tickets pass.
  lane& unknown_lane(CUcontext context);
  void set_young(lane& locked, bool young) noexcept;
  /// Takes the lanes away from streams that seem to be gone, or from all that can do without.
  void retire_lanes(bool all);

  /// Null unless `address` starts a live block. One that is in a lane is moved to `tracked`.
  tracked_entry* track(std::uintptr_t address);
  tracked_entry& track(const block& entry);
  /// Moves all of a locked lane's live blocks there.
  void track_all(lane& locked);
  void untrack(const block& entry) noexcept;

  [[nodiscard]] pool_usage usage();

  spin_lock lock;
  const bool host_ordered;
  const stream_identity identity;
  heap ranges;
  footprint budget;
  lane_directory lanes;
  capture_list captures;
  std::unordered_map<std::uintptr_t, tracked_entry> tracked;
  std::vector<parked_block> parked;
  const std::unique_ptr<backing> memory;
  page_mover* const mover;

 private:
  void flush_large_unfenced(lane& locked);
  [[nodiscard]] std::vector<extent> fenced_parts(const lane& locked) const;
  void retire(lane& each, bool even_if_busy);
  void count_idle(lane& each, pool_usage& usage);

  /// As the lanes last reported it. Frees into a cache aren't seen, so it can be too high.
  std::size_t lanes_live_bytes_ = 0;
  std::size_t tracked_bytes_ = 0;
  std::uint64_t progress_seen_by_parked_ = 0;
  const lane* last_large_taker_ = nullptr;
  std::size_t rivalry_left_ = 0;
  std::size_t old_lanes_ = 0;
  std::size_t lanes_before_retiring_ = 0;
};

}  // namespace millpond
