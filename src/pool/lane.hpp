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
    const std::size_t units = wanted.bytes / unit_bytes;
    const block_cache::item* const found =
        cache_.pop(units, wanted.alignment, [&](std::size_t more) {
          // Seldom reached by a program that repeats its sizes.
          constexpr std::size_t large_units = large_bytes / unit_bytes;
          if (units >= large_units) return more <= std::min(units / 128, large_units - 1);
          const bool generous = excess_bytes_ < allowed.excess_bytes + live_[0] / 128;
          return more <= units >> (generous ? 3 : 7) && units + more < large_units;
        });
    if (found == nullptr) return 0;

    const std::uintptr_t address = found->address;
    const std::size_t bytes = std::size_t{found->units} * unit_bytes;
    const std::size_t unfenced = found->fence == fences.next() ? ~std::size_t{0} : 0;
    block& reused = blocks_.at(address);
    reused.revive(bytes - wanted.requested);
    unfenced_bytes_ -= unfenced & bytes;
    unfenced_blocks_[reused.is_coarse()] += unfenced;
    cached_[is_large(bytes)] -= bytes;
    live_[is_large(bytes)] += wanted.requested;
    excess_bytes_ += bytes - wanted.requested;
    return address;
  }

  /// Null unless `address` starts a live block of this lane.
  [[nodiscard]] block* find_live(std::uintptr_t address) noexcept {
    block* const found = blocks_.find(address);
    return found != nullptr && !found->is_cached() ? found : nullptr;
  }

  /// Frees a live block into the cache, unfenced. If it throws, the block is still live.
  [[gnu::always_inline]] void cache(block& freed) {
    const block copy = freed;
    cache_.push(copy.address(), copy.units, fences.next());
    freed.set_cached();
    count_as_gone(copy);
    cached_[is_large(copy.bytes())] += copy.bytes();
    unfenced_bytes_ += copy.bytes();
    ++unfenced_blocks_[copy.is_coarse()];
  }

  /// Whether its large blocks should go back to the heap. They do when the last is freed, since the
  /// stream may be about to end.
  [[nodiscard]] bool hoards(const allowance& allowed) const noexcept {
    return cached_[1] > (live_[1] != 0 ? std::size_t{allowed.large_bytes} : 0);
  }

  [[nodiscard]] bool is_due_a_fence(const allowance& allowed) const noexcept {
    return eager_ || hoards(allowed) || unfenced_bytes_ > allowed.unfenced_bytes ||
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
      block& drained = blocks_.at(item.address);
      const range_id range = drained.range;
      cached_[is_large(drained.bytes())] -= drained.bytes();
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
  /// Whether its small cached blocks are out of proportion to its small live ones.
  [[nodiscard]] bool is_bloated(const allowance& allowed) const noexcept {
    return cached_[0] > live_[0] / 4 * 3 + allowed.small_bytes;
  }
  [[nodiscard]] bool caches_large() const noexcept { return cached_[1] != 0; }
  [[nodiscard]] std::size_t live_blocks() const noexcept { return blocks_.size() - cache_.size(); }
  /// As requested. Needs no lock.
  [[nodiscard]] std::size_t live_bytes() const noexcept { return live_[0] + live_[1]; }
  [[nodiscard]] std::vector<block> list_live() const;
  void shrink() { blocks_.shrink(); }

  spin_lock lock;
  /// These two change under both locks, and may be read under none, as a hint.
  relaxed<stream_id> id{stream_id::none};
  /// The stream's handle, while a call with it is sure to mean this stream and no capture.
  relaxed<CUstream> direct;

 private:
  static std::size_t is_large(std::size_t bytes) noexcept { return bytes >= large_bytes ? 1 : 0; }
  void count_as_live(const block& each) noexcept {
    live_[is_large(each.bytes())] += each.requested();
    excess_bytes_ += each.excess();
  }
  void count_as_gone(const block& each) noexcept {
    live_[is_large(each.bytes())] -= each.requested();
    excess_bytes_ -= each.excess();
  }
  void close_fence() noexcept;

  bool eager_ = true;
  bool young_ = true;
  bool owes_fence_ = false;
  /// Bytes of small and of large blocks.
  std::array<relaxed<std::size_t>, 2> live_;
  std::array<std::size_t, 2> cached_{};
  std::size_t excess_bytes_ = 0;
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
