#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <thread>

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
  /// A cached block for the request, now live; or 0.
  std::uintptr_t reuse(const need& wanted, const allowance& allowed) noexcept {
    const bool generous = excess_bytes_ < allowed.excess_bytes + used_bytes_ / 128;
    const std::size_t units = wanted.bytes / unit_bytes;
    const std::size_t tolerance =
        std::min(units >> (generous ? 3 : 7), block::max_excess / unit_bytes);
    const block_cache::item* const found = cache_.pop(units, units + tolerance, wanted.alignment);
    if (found == nullptr) return 0;

    block& reused = *blocks_.find(found->address);
    const std::size_t unfenced = found->fence == fences.next() ? 1 : 0;
    unfenced_bytes_ -= unfenced * reused.bytes();
    unfenced_blocks_[reused.coarse] -= unfenced;
    cached_bytes_ -= reused.bytes();
    reused.cached = 0;
    reused.excess = (reused.bytes() - wanted.requested) & block::max_excess;
    count_as_live(reused);
    return found->address;
  }

  /// Null unless `address` starts a live block of this lane.
  [[nodiscard]] block* find_live(std::uintptr_t address) noexcept {
    block* const found = blocks_.find(address);
    return found != nullptr && found->cached == 0 ? found : nullptr;
  }

  /// Frees a live block into the cache, unfenced. If it throws, the block is still live.
  void cache(block& freed) {
    cache_.push(freed.address(), freed.units, fences.next());
    freed.cached = 1;
    count_as_gone(freed);
    cached_bytes_ += freed.bytes();
    unfenced_bytes_ += freed.bytes();
    ++unfenced_blocks_[freed.coarse];
  }

  [[nodiscard]] bool is_due_a_fence(const allowance& allowed) const noexcept {
    return eager_ || unfenced_bytes_ > allowed.unfenced_bytes ||
           unfenced_blocks_[0] * allowed.toll[0] + unfenced_blocks_[1] * allowed.toll[1] >
               allowed.pinned_bytes;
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

  /// Removes the fenced blocks of `least_bytes` or more from the cache, for `visit(range, fence)`.
  template <class Visit>
  void drain(std::size_t least_bytes, Visit visit) {
    cache_.drain(least_bytes / unit_bytes, fences.next(), [&](const block_cache::item& item) {
      block& drained = *blocks_.find(item.address);
      const range_id range = drained.range;
      cached_bytes_ -= drained.bytes();
      blocks_.erase(drained);
      visit(range, item.fence);
    });
  }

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

  [[nodiscard]] const block_cache& cached() const noexcept { return cache_; }
  [[nodiscard]] std::size_t cached_bytes() const noexcept { return cached_bytes_; }
  [[nodiscard]] std::size_t live_blocks() const noexcept { return blocks_.size() - cache_.size(); }
  [[nodiscard]] std::size_t live_bytes() const noexcept { return used_bytes_ - excess_bytes_; }
  /// The whole size of the live blocks. Needs no lock.
  [[nodiscard]] std::size_t used_bytes() const noexcept { return used_bytes_; }
  [[nodiscard]] std::vector<block> list_live() const;
  void shrink() { blocks_.shrink(); }

  spin_lock lock;
  /// These two change under both locks, and may be read under none, as a hint.
  relaxed<stream_id> id{stream_id::none};
  /// The stream's handle, while a call with it is sure to mean this stream and no capture.
  relaxed<CUstream> direct;

 private:
  void count_as_live(const block& each) noexcept {
    used_bytes_ += each.bytes();
    excess_bytes_ += each.excess;
  }
  void count_as_gone(const block& each) noexcept {
    used_bytes_ -= each.bytes();
    excess_bytes_ -= each.excess;
  }
  void close_fence() noexcept;

  bool eager_ = true;
  bool young_ = true;
  bool owes_fence_ = false;
  relaxed<std::size_t> used_bytes_;
  std::size_t excess_bytes_ = 0;
  std::size_t cached_bytes_ = 0;
  std::size_t unfenced_bytes_ = 0;
  std::array<std::size_t, 2> unfenced_blocks_{};
  block_table blocks_;
  block_cache cache_;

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
  /// Tells whether it was used between two looks.
  std::uint64_t last_seen = 0;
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
