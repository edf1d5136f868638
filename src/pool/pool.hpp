#pragma once

#include <memory>
#include <mutex>

#include "pool/search.hpp"
#include "pool/stock.hpp"

namespace millpond {

/// The stream-ordered pool behind every public one: lanes over a stock, over some backing.
/// Every member is thread-safe.
///
/// The warm path, here and in warm_path.cpp, takes one lane's lock. Each of its steps ends by
/// jumping to the next, and so has few registers to save: what is unusual goes in another step.
class pool : public std::enable_shared_from_this<pool> {
 public:
  pool(const pool_settings& settings, const backing_factory& make_backing)
      : stock_{settings, make_backing}, device_{settings.device} {}

  /// A block for work queued on the stream from now on. Not for a host-ordered pool.
  [[gnu::always_inline]] void* allocate(CUstream stream, std::size_t bytes, std::size_t alignment) {
    if (must_refuse(bytes, alignment)) [[unlikely]] {
      return refuse(bytes, alignment);
    }
    lane* const guess = stock_.lanes.guess(stream);
    return try_direct(guess, stream) ? allocate_in(*guess, bytes, alignment)
                                     : allocate_by_id(stream, bytes, alignment, guess);
  }

  /// A block that no work uses any more, for a call that was given this stream.
  void* allocate_idle(CUstream stream, std::size_t bytes, std::size_t alignment);

  [[gnu::always_inline]] void deallocate(CUstream stream, void* pointer) noexcept {
    if (pointer == nullptr || driver::closed()) [[unlikely]] {
      return;
    }
    const auto address = reinterpret_cast<std::uintptr_t>(pointer);
    lane* const guess = stock_.lanes.guess(stream);
    // The lock and the driver's queries then hide the cache miss.
    if (guess != nullptr) guess->prefetch(address);
    try_direct(guess, stream) ? free_in(*guess, address) : free_by_id(stream, address, guess);
  }

  void use_on(const void* pointer, CUstream stream);

  /// Each returns a token that keeps the promise until it is destroyed.
  [[nodiscard]] std::shared_ptr<void> declare(CUstream stream);
  [[nodiscard]] std::shared_ptr<void> announce_capture();

  [[nodiscard]] const std::optional<device_id>& device() const noexcept { return device_; }
  [[nodiscard]] pool_usage usage();
  [[nodiscard]] std::size_t held_lately() const noexcept { return stock_.budget.held_lately(); }
  [[nodiscard]] detail::page_counters pages();
  void reset_peak();
  void set_limit(std::optional<std::size_t> limit);
  void reserve(std::size_t bytes);
  /// Only for a pool of a device.
  void enable_peer_access(device_id peer);

  enum class effort {
    /// Only what can go without any wait.
    at_once,
    /// Also what has a fence to wait for. This disturbs no capture.
    await_fences,
    /// Also synchronises contexts.
    synchronize,
  };
  /// Gives memory back until it holds no more than `keep`, and returns how much.
  std::size_t trim(std::size_t keep, effort how);

  /// Ends the pool's life as an allocator; the blocks that are left count as freed on no stream.
  /// It can still be trimmed, and must be until it holds nothing.
  void close();
  [[nodiscard]] bool is_empty();
  [[nodiscard]] bool moves_pages() const noexcept { return stock_.mover != nullptr; }

  /// Fences a stream that the caller was given and that doesn't capture, if it has a lane here.
  void fence(stream_id id);

 private:
  using lane_lock = std::unique_lock<spin_lock>;

  /// Zero bytes too, which wraps.
  static bool must_refuse(std::size_t bytes, std::size_t alignment) noexcept {
    return bytes - 1 >= block::max_bytes || alignment > block::max_bytes || driver::closed();
  }

  /// Locks the lane if it is sure to be the stream's.
  [[gnu::always_inline]] static bool try_direct(lane* guess, CUstream stream) noexcept {
    if (guess == nullptr || guess->direct != stream) return false;
    guess->lock.lock();
    if (guess->direct == stream) [[likely]] {
      return true;
    }
    guess->lock.unlock();
    return false;
  }

  /// The stream's lane, locked; or null while the stream captures.
  [[gnu::always_inline]] lane* enter(CUstream stream, lane* guess) {
    const stream_id id = stock_.identity.id_of(stream);
    if (id == stream_id::none) [[unlikely]] {
      return nullptr;
    }
    // The handle's guess is there at once, where the id's takes two more loads after the queries.
    if (guess == nullptr || guess->id != id) [[unlikely]] {
      guess = stock_.lanes.guess(id);
      if (guess == nullptr || guess->id != id) return &bind(stream, id);
    }
    guess->lock.lock();
    if (guess->id == id) [[likely]] {
      return guess;
    }
    guess->lock.unlock();
    return &bind(stream, id);
  }
  lane& bind(CUstream stream, stream_id id);

  // Whatever is given a lane named `own` gets it locked, and unlocks it.

  // warm_path.cpp
  void* allocate_by_id(CUstream stream, std::size_t bytes, std::size_t alignment, lane* guess);
  void* allocate_in(lane& own, std::size_t bytes, std::size_t alignment);
  void* allocate_large_in(lane& own, std::size_t bytes, std::size_t alignment);
  void free_by_id(CUstream stream, std::uintptr_t address, lane* guess) noexcept;
  void free_in(lane& own, std::uintptr_t address) noexcept;

  // allocate.cpp
  void* allocate_from_heap(lane& own, std::size_t bytes, std::size_t alignment,
                           bool stream_ordered);
  void* allocate_slowly(lane& own, const need& wanted, bool stream_ordered);
  void* allocate_in_capture(CUstream stream, std::size_t bytes, std::size_t alignment);
  block find(pool_lock& lock, const need& wanted, const requester& who);
  void* refuse(std::size_t bytes, std::size_t alignment);
  [[noreturn]] void fail(std::size_t bytes, const shortage& why);

  // free.cpp
  void settle(lane& own) noexcept;
  void free_slowly(lane& own, std::uintptr_t address) noexcept;
  bool adopt_foreign(lane& taker, lane_lock& locked, std::uintptr_t address);
  void free_tracked(CUstream stream, std::uintptr_t address);
  void free_unordered(CUstream stream, std::uintptr_t address) noexcept;
  bool free_into_capture(tracked_entry& freed, CUstream stream);
  void cover(tracked_entry& freed, const block_user& user);
  void cover_later(tracked_entry& freed, const block_user& user);
  void park(tracked_entry& freed);
  capture* join_capture(CUstream stream, CUcontext context);

  // declare.cpp
  void end_declaration(lane& declared) noexcept;
  void end_announcement() noexcept;
  void update_trust(lane& each) noexcept;

  // upkeep.cpp
  void synchronize_contexts(pool_lock& lock);

  stock stock_;
  const std::optional<device_id> device_;
  /// Under the stock's lock.
  std::size_t announcements_ = 0;
};

}  // namespace millpond
