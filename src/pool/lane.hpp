#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <span>
#include <thread>
#include <utility>

#include "heap/block_table.hpp"
#include "order/hold.hpp"
#include "order/stream_identity.hpp"
#include "pool/block_cache.hpp"
#include "pool/footprint.hpp"
#include "pool/need.hpp"
#include "support/spin_lock.hpp"

namespace millpond {

/// The thread counts only for the per-thread handle, which is another stream in each.
struct stream_name {
  explicit stream_name(CUstream stream = nullptr) noexcept
      : handle{stream},
        thread{stream == CU_STREAM_PER_THREAD ? std::this_thread::get_id() : std::thread::id{}} {}

  [[nodiscard]] bool is_of_this_thread() const noexcept { return *this == stream_name{handle}; }
  friend bool operator==(const stream_name&, const stream_name&) = default;

  CUstream handle;
  std::thread::id thread;
};

/// One stream's part of a pool: its blocks, live and cached, and its fences. A lane lives as long
/// as its pool and passes from stream to stream, so a stale pointer to one is safe to lock.
///
/// Everything needs `lock`, unless it says otherwise. The pool's lock comes first; a thread that
/// holds a lane's may only try for it.
class alignas(64) lane {
 public:
  /// Each gives a cached block for the request, now live; or 0.
  [[gnu::always_inline]] std::uintptr_t reuse_small(const need& wanted,
                                                    const allowance& allowed) noexcept {
    const cached_block* const found = small_.pop(wanted, [this, &allowed] {
      return excess_bytes_ < allowed.excess_bytes + (live_bytes_ >> allowed.excess_shift);
    });
    return found != nullptr ? revive(*found, wanted) : 0;
  }
  [[gnu::always_inline]] std::uintptr_t reuse_large(const need& wanted) noexcept {
    cached_block found;
    if (!large_.pop(wanted, found)) return 0;
    live_large_bytes_ += wanted.requested;
    return revive(found, wanted);
  }

  /// Null unless `address` starts a live block of this lane.
  [[nodiscard]] block* find_live(std::uintptr_t address) noexcept {
    block* const found = blocks_.find(address);
    return found != nullptr && !found->is_cached() ? found : nullptr;
  }

  [[nodiscard]] bool can_cache(const block& freed) const noexcept {
    return freed.bytes() >= large_bytes ? large_.has_room() : small_.has_room();
  }
  void make_room_to_cache() {
    small_.make_room();
    large_.make_room();
  }

  /// Frees a live block into the cache, unfenced, and says whether the lane is now due a fence.
  /// It needs `can_cache`.
  [[nodiscard, gnu::always_inline]] bool cache(block& freed, const allowance& allowed) noexcept {
    const bool is_large = freed.bytes() >= large_bytes;
    const cached_block item{freed.address(), open_fence_, freed.units, blocks_.place_of(freed)};
    is_large ? large_.push(item) : small_.push(item);
    const block copy = freed;
    freed.set_cached();
    count_as_gone(copy);
    unfenced_bytes_ += copy.bytes();
    ++unfenced_blocks_[copy.is_coarse()];
    return (is_large && hoards(allowed)) || eager_ || unfenced_bytes_ > allowed.unfenced_bytes ||
           unfenced_blocks_[0] * allowed.toll[0] + unfenced_blocks_[1] * allowed.toll[1] >
               allowed.pinned_bytes;
  }

  /// Whether its large blocks should go back to the heap. They do when the last of several is
  /// freed, since the stream may be about to end.
  [[nodiscard]] bool hoards(const allowance& allowed) const noexcept {
    return allowed.reuses_cache &&
           (large_.bytes() > allowed.large_bytes ||
            large_.size() > (live_large_bytes_ != 0 ? large_cache::most_blocks : 1));
  }

  /// Needs no lock.
  void prefetch(std::uintptr_t address) const noexcept { blocks_.prefetch(address); }

  /// Makes sure that `add_live` can't throw.
  void prepare() { blocks_.prepare(); }
  block& add_live(const block& added) noexcept {
    count_as_live(added);
    return blocks_.insert(added);
  }
  block remove_live(block& removed) noexcept;

  /// Takes the fenced blocks of one zone out of the cache and the table, for `visit(range, fence)`.
  /// Before that it gives a few at a time to `foresee(range)`, so that cache misses overlap.
  template <class Foresee, class Visit>
  void drain(zone which, std::size_t least_bytes, Foresee foresee, Visit visit) noexcept {
    const auto remove = [&](const cached_block& item) { visit(forget(item), item.fence); };
    if (which == zone::large) return large_.drain(open_fence_, remove);

    std::array<cached_block, 16> batch;
    std::size_t count = 0;
    const auto finish_batch = [&] {
      const std::span items{batch.data(), std::exchange(count, 0)};
      for (const cached_block& item : items) foresee(blocks_.at(item.address, item.place).range);
      for (const cached_block& item : items) remove(item);
    };
    small_.drain(least_bytes, open_fence_, [&](const cached_block& item) {
      blocks_.prefetch(item.address);
      batch[count++] = item;
      if (count == batch.size()) finish_batch();
    });
    finish_batch();
  }

  /// The same for all large blocks. An unfenced one is noted among the `loose` addresses, since in
  /// the heap it merges with fenced memory, which must stay within the reach of other streams.
  template <class Visit>
  void drain_loosely(Visit visit) {
    loose_.reserve(loose_.size() + large_.size());
    large_.drain(open_fence_ + 1, [&](const cached_block& item) {
      if (item.fence == open_fence_) loose_.push_back({range_id::none, item.address, item.bytes()});
      visit(forget(item), item.fence);
    });
  }

  /// Home addresses that were freed since the last fence, and are no longer in the cache.
  [[nodiscard]] const std::vector<extent>& loose() const noexcept { return loose_; }

  /// Covers every free so far, if any is not. False where the stream can't take work now.
  bool fence(fence_timing timing);
  /// Asks for a fence as soon as the stream can be given one.
  ticket owe_fence() noexcept;
  /// For a caller that will synchronise the context: the fence that this makes pass.
  fence_number assume_fence() noexcept;
  [[nodiscard]] bool lacks_fence() const noexcept { return unfenced_bytes_ != 0 || owes_fence_; }

  /// A young lane fences every free, so that a short-lived stream strands nothing.
  void set_young(bool young) noexcept;
  [[nodiscard]] bool is_young() const noexcept { return young_; }

  template <class Visit>
  void for_each_cached(Visit visit) const {
    small_.for_each(visit);
    large_.for_each(visit);
  }
  [[nodiscard]] std::size_t cached_blocks() const noexcept { return small_.size() + large_.size(); }
  /// Whether its small cached blocks are out of proportion to its small live ones.
  [[nodiscard]] bool is_bloated(const allowance& allowed) const noexcept {
    return small_.bytes() > (live_bytes_ - live_large_bytes_) / 4 * 3 + allowed.small_bytes;
  }
  /// Whether the range of any cached large block passes the test.
  template <class Test>
  [[nodiscard]] bool caches(Test test) noexcept {
    bool found = false;
    large_.for_each([&](const cached_block& item) {
      found |= test(blocks_.at(item.address, item.place).range);
    });
    return found;
  }
  [[nodiscard]] bool caches_large() const noexcept { return large_.size() != 0; }
  [[nodiscard]] std::size_t live_blocks() const noexcept {
    return blocks_.size() - cached_blocks();
  }
  /// As requested. Needs no lock.
  [[nodiscard]] std::size_t live_bytes() const noexcept { return live_bytes_; }
  [[nodiscard]] std::vector<block> list_live() const;
  void shrink() { blocks_.shrink(); }

  spin_lock lock;
  /// These two change under both locks, and may be read under none, as a hint.
  relaxed<stream_id> id{stream_id::none};
  /// The stream's handle, while a call with it is sure to mean this stream and no capture.
  relaxed<CUstream> direct;

 private:
  [[gnu::always_inline]] std::uintptr_t revive(const cached_block& found,
                                               const need& wanted) noexcept {
    const cached_block item = found;
    const std::size_t unfenced = item.fence == open_fence_ ? 1 : 0;
    block& reused = blocks_.at(item.address, item.place);
    const bool is_coarse = reused.is_coarse();
    reused.revive(item.bytes() - wanted.requested);
    unfenced_bytes_ -= unfenced * item.bytes();
    unfenced_blocks_[is_coarse] -= unfenced;
    live_bytes_ += wanted.requested;
    excess_bytes_ += item.bytes() - wanted.requested;
    return item.address;
  }
  range_id forget(const cached_block& item) noexcept {
    block& drained = blocks_.at(item.address, item.place);
    const range_id range = drained.range;
    blocks_.erase(drained);
    return range;
  }
  void count_as_live(const block& each) noexcept {
    if (each.bytes() >= large_bytes) live_large_bytes_ += each.requested();
    live_bytes_ += each.requested();
    excess_bytes_ += each.excess();
  }
  void count_as_gone(const block& each) noexcept {
    if (each.bytes() >= large_bytes) live_large_bytes_ -= each.requested();
    live_bytes_ -= each.requested();
    excess_bytes_ -= each.excess();
  }
  void close_fence() noexcept;

  bool eager_ = true;
  bool young_ = true;
  bool owes_fence_ = false;
  /// `fences.next()`, kept near the rest of the warm path.
  fence_number open_fence_ = 1;
  relaxed<std::size_t> live_bytes_;
  std::size_t live_large_bytes_ = 0;
  std::size_t excess_bytes_ = 0;
  std::size_t unfenced_bytes_ = 0;
  std::array<std::size_t, 2> unfenced_blocks_{};
  block_table blocks_;
  large_cache large_;
  small_cache small_;
  std::vector<extent> loose_;

 public:
  timeline fences;
  /// Its handle may be stale, except inside a call that was given it, and while `on_demand`.
  /// Changes under both locks.
  stream_name name;
  /// Whether any thread may fence it. Changes under both locks.
  bool on_demand = false;
  /// The fence at which it stops being young.
  fence_number comes_of_age = 0;
  /// Where the last block came from that was allocated on another stream.
  lane* supplier = nullptr;
  /// Keeps the lane with its stream while a call holds neither lock. Needs no lock to fall.
  std::atomic<unsigned> pins{0};

  // The rest needs the pool's lock instead.
  owner_id owner = owner_id::taken;
  std::size_t declarations = 0;
  std::size_t reported_bytes = 0;
  /// How far the present search may use its ranges.
  fence_number usable_fence = 0;
  /// Its next fence and live bytes at the last look, to tell whether it was used since.
  std::pair<fence_number, std::size_t> last_seen;
};

/// Made under the lane's lock or the pool's.
class lane_pin {
 public:
  explicit lane_pin(lane& pinned) noexcept : lane_{pinned} { ++lane_.pins; }
  lane_pin(const lane_pin&) = delete;
  lane_pin& operator=(const lane_pin&) = delete;
  ~lane_pin() { --lane_.pins; }

 private:
  lane& lane_;
};

}  // namespace millpond
