#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <optional>

#include <millpond/device.hpp>

#include "heap/heap.hpp"
#include "pool/footprint.hpp"
#include "pool/need.hpp"
#include "support/faults.hpp"
#include "support/spin_lock.hpp"

namespace millpond {

class page_mover;

/// Holds a pool's lock, and keeps the error handler from running under it.
class pool_lock {
 public:
  explicit pool_lock(spin_lock& lock) noexcept : lock_{lock} {}
  pool_lock(spin_lock& lock, std::adopt_lock_t adopt) noexcept : lock_{lock, adopt} {}

  /// Runs something that may block, or that is a user's, with the lock released.
  template <class Call>
  auto without(Call call) {
    lock_.unlock();
    const auto relock = [](std::unique_lock<spin_lock>* lock) { lock->lock(); };
    const std::unique_ptr<std::unique_lock<spin_lock>, decltype(relock)> guard{&lock_, relock};
    return call();
  }

 private:
  deferred_faults faults_;
  std::unique_lock<spin_lock> lock_;
};

/// Where a pool's memory comes from and goes back to. It adds clean ranges to the heap and removes
/// them, and keeps the footprint's count. Every call needs the pool's lock; one that is given the
/// lock may release it for a while.
class backing {
 public:
  backing() = default;
  backing(const backing&) = delete;
  backing& operator=(const backing&) = delete;
  /// It holds no memory by then.
  virtual ~backing() = default;

  /// Takes about `budget` bytes at most, and returns a place for the block, which may start in
  /// usable ranges that were there. If it takes nothing for lack of memory, it sets `why`.
  virtual std::optional<extent> grow(const need& wanted, std::size_t budget,
                                     const range_filter& usable, shortage& why,
                                     pool_lock& lock) = 0;

  /// Adds at least `bytes` for large blocks, or sets `why` and returns false.
  virtual bool add(std::size_t bytes, shortage& why, pool_lock& lock) = 0;

  /// Gives back clean pages until the pool holds no more than `keep`.
  virtual void release(std::size_t keep, pool_lock& lock) = 0;

  virtual void enable_peer_access(device_id peer) = 0;

  /// Waits for the threads that have released the lock to take or give back memory. True if they
  /// changed anything.
  virtual bool await_others(pool_lock& /*lock*/) { return false; }

  /// Null where pages can't be mapped twice. There, `release` may also wait for the device.
  [[nodiscard]] virtual page_mover* mover() noexcept { return nullptr; }
};

using backing_factory = std::function<std::unique_ptr<backing>(heap&, footprint&)>;

}  // namespace millpond
