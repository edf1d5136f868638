#pragma once

#include <unistd.h>

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include <millpond/counter.hpp>

#include "caller/thread_slot.hpp"

namespace millpond {

/// Counters that a meter keeps up to date. Read and change them only during a `meter::pause`.
struct gauge {
  counter bytes;
  counter allocations;
  /// The one thread that it counts; empty for all.
  std::optional<thread_mark> thread;
};

/// Counts the allocations and frees of any number of threads into gauges, with exact peaks. An
/// allocation costs one atomic instruction and a free none, and neither writes a shared cache line.
///
/// Each thread adds to a ledger of its own, which has a ceiling. The ceilings are set so that no
/// gauge can pass its peak while every ledger is under its own. A thread that goes over doesn't
/// return until a *pause* has read all the ledgers at one instant, brought the gauges up to date,
/// and shared out the room below the peaks anew. One pause serves all who are waiting.
///
/// A thread writes its ledger and then reads `paused_`; a pause sets `paused_` and then reads the
/// ledgers. For allocations both are sequentially consistent, so either the pause sees the entry or
/// the thread sees the new ceiling. A free needs no such order, since it can't make a peak.
class meter {
 public:
  /// While it lives, the gauges are exact and nobody else uses them. In a forked child, where other
  /// threads may have vanished in mid-call, it does nothing and the gauges stand still.
  class pause {
   public:
    explicit pause(meter& owner) noexcept;
    pause(const pause&) = delete;
    pause& operator=(const pause&) = delete;
    ~pause();

    [[nodiscard]] std::vector<gauge*>& gauges() const noexcept { return owner_.gauges_; }

   private:
    meter& owner_;
    bool real_;
  };

  void count_allocation(std::size_t bytes) noexcept {
    const std::size_t slot = own_slot();
    if (slot == no_slot) [[unlikely]] {
      return count_directly(bytes, true);
    }
    ledger& own = ledgers_[slot];
    const amount out = own.freed.sum.load();
    const amount in = own.allocated.enter<std::memory_order_seq_cst>(bytes);
    if (paused_.load() || own.over_ceiling(in, out)) [[unlikely]] {
      get_under_ceiling(own);
    }
  }

  void count_free(std::size_t bytes) noexcept {
    const std::size_t slot = own_slot();
    if (slot == no_slot) [[unlikely]] {
      return count_directly(bytes, false);
    }
    ledgers_[slot].freed.enter<std::memory_order_release>(bytes);
    // A pause needs the ledgers to stand still for a moment.
    if (paused_.load(std::memory_order_relaxed)) [[unlikely]] {
      wait_for_pause();
    }
  }

  /// True in a forked child.
  [[nodiscard]] bool frozen() const noexcept;

 private:
  /// Both wrap.
  struct amount {
    std::uint64_t bytes = 0;
    std::uint64_t blocks = 0;
  };

  struct shared_amount {
    [[nodiscard]] amount load() const noexcept {
      return {bytes.load(std::memory_order_acquire), blocks.load(std::memory_order_acquire)};
    }
    void store(amount value) noexcept {
      bytes.store(value.bytes, std::memory_order_release);
      blocks.store(value.blocks, std::memory_order_release);
    }

    std::atomic<std::uint64_t> bytes{0};
    std::atomic<std::uint64_t> blocks{0};
  };

  // Each has its own version, since a load of what an atomic instruction just wrote is slow.
  struct column {
    /// Returns the new sum.
    template <std::memory_order Order>
    amount enter(std::size_t bytes) noexcept {
      const std::uint64_t before = version.load(std::memory_order_relaxed);
      const amount old = sum.load();
      const amount now{old.bytes + bytes, old.blocks + 1};
      version.store(before + 1, std::memory_order_relaxed);
      sum.store(now);
      version.store(before + 2, Order);
      return now;
    }

    /// Odd during an entry.
    std::atomic<std::uint64_t> version{0};
    shared_amount sum;
  };

  // Two cache lines, since processors fetch them in pairs.
  struct alignas(128) ledger {
    [[nodiscard]] bool over_ceiling(amount in, amount out) const noexcept {
      const amount most = ceiling.load();
      return static_cast<std::int64_t>(in.bytes - out.bytes - most.bytes) > 0 ||
             static_cast<std::int64_t>(in.blocks - out.blocks - most.blocks) > 0;
    }
    [[nodiscard]] bool over_ceiling() const noexcept {
      return over_ceiling(allocated.sum.load(), freed.sum.load());
    }

    column allocated;
    alignas(64) column freed;
    /// For `allocated` less `freed`. Only a pause writes it.
    shared_amount ceiling;
  };

  struct reading {
    amount allocated;
    amount freed;
  };

  /// What pauses know of a ledger.
  struct account {
    reading latest;
    /// What the gauges include.
    reading counted;
    /// The pause from which on it gets no share, unless it allocates again.
    std::uint64_t idle_from = 0;
    amount share;
  };

  [[gnu::noinline]] void get_under_ceiling(const ledger& own) noexcept;
  [[gnu::noinline]] void wait_for_pause() const noexcept;
  [[gnu::noinline]] void count_directly(std::size_t bytes, bool allocation) noexcept;

  [[nodiscard]] bool try_pause() noexcept { return !paused_.load() && !paused_.exchange(true); }
  void read_ledgers() noexcept;
  void update_gauges() noexcept;
  void set_ceilings_and_resume() noexcept;

  alignas(128) std::atomic<bool> paused_{false};
  std::array<ledger, slot_count> ledgers_;

  // Guarded by `paused_`.
  std::vector<gauge*> gauges_;
  std::size_t slots_read_ = 0;
  std::uint64_t pauses_ = 0;
  std::array<account, slot_count> accounts_;

  pid_t process_ = getpid();
};

}  // namespace millpond
