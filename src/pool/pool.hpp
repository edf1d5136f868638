#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <set>

#include <millpond/pool_usage.hpp>

#include "pool/parts.hpp"

namespace millpond {

struct requester;

/// The stream-ordered pool behind every public one, and the only code that takes the central lock.
/// Every member is thread-safe.
///
/// The warm path, here and in warm_path.cpp, takes one cache's lock. Each of its steps ends by
/// jumping to the next, and so has few registers to save: what is unusual goes in another step.
class pool : public std::enable_shared_from_this<pool> {
 public:
  explicit pool(const pool_settings& settings) : the_{settings} {}

  /// A block for work queued on the stream from now on. Not for a host-ordered pool.
  [[gnu::always_inline]] void* allocate(CUstream stream, std::size_t bytes, std::size_t alignment) {
    if (must_refuse(bytes, alignment)) [[unlikely]] {
      return refuse(bytes, alignment);
    }
    stream_cache* const guess = the_.streams.guess(stream);
    return lock_if_sure(guess, stream) ? allocate_in(*guess, bytes, alignment)
                                       : allocate_by_id(stream, bytes, alignment, guess);
  }

  /// A block that no work uses any more, for a call that was given this stream.
  void* allocate_idle(CUstream stream, std::size_t bytes, std::size_t alignment);
  /// The same for a call that was given none. Its free is one on the legacy stream.
  void* allocate_synchronously(std::size_t bytes, std::size_t alignment);

  [[gnu::always_inline]] void deallocate(CUstream stream, void* pointer) noexcept {
    if (pointer == nullptr || driver::closed()) [[unlikely]] {
      return;
    }
    const auto address = reinterpret_cast<std::uintptr_t>(pointer);
    stream_cache* const guess = the_.streams.guess(stream);
    // The lock and the driver's queries then hide the cache miss.
    if (guess != nullptr) guess->prefetch(address);
    lock_if_sure(guess, stream) ? free_in(*guess, address) : free_by_id(stream, address, guess);
  }

  void use_on(const void* pointer, CUstream stream);

  /// Says that a framework allocates on the streams that have this handle. Not for host memory.
  void bind(CUstream stream) {
    if (!the_.streams.is_surely_bound(stream)) bind_handle(stream);
    if (CUcontext second = the_.identity.second_context_of(stream)) add_context(second);
  }
  /// The same for a handle whose stream may be gone.
  void bind_handle(CUstream stream);
  [[nodiscard]] bool is_bound(CUstream stream);
  [[nodiscard]] bool is_one_of_several_bound(CUstream stream) {
    return the_.streams.bound_handles() > 1 && is_bound(stream);
  }

  /// Whether `bind` has nothing to do.
  [[nodiscard]] bool needs_no_binding(CUstream stream) {
    return the_.streams.is_surely_bound(stream) &&
           the_.identity.second_context_of(stream) == nullptr;
  }

  /// Each returns a token that keeps the promise until it is destroyed.
  [[nodiscard]] std::shared_ptr<void> declare(CUstream stream);
  [[nodiscard]] std::shared_ptr<void> announce_capture();

  // These need no lock, so they may lag behind another thread.
  [[nodiscard]] const std::optional<device_id>& device() const noexcept { return the_.device; }
  /// These two count its siblings too.
  [[nodiscard]] std::size_t held_lately() const noexcept { return the_.books.joint().held(); }
  [[nodiscard]] std::size_t on_host_lately() const noexcept { return the_.books.joint().on_host(); }
  [[nodiscard]] std::size_t held_by_siblings() const noexcept {
    return the_.books.held_by_siblings();
  }
  [[nodiscard]] bool has_siblings() const noexcept { return the_.books.joint().pools > 1; }
  /// Also true of itself.
  [[nodiscard]] bool is_sibling_of(const pool& other) const noexcept {
    return &the_.books.joint() == &other.the_.books.joint();
  }
  [[nodiscard]] std::optional<std::size_t> limit() const noexcept { return the_.books.limit(); }
  [[nodiscard]] bool moves_pages() const noexcept { return the_.memory.moves_pages(); }

  /// The peaks and the count of overflows are joint ones.
  [[nodiscard]] pool_usage usage();
  /// With its siblings'.
  [[nodiscard]] detail::page_counters pages();
  /// What one request could get, after any wait.
  [[nodiscard]] std::size_t largest_request();
  /// What is wrong with the books, or nothing. No other call may be under way.
  [[nodiscard]] std::string validate();
  void reset_peak();
  void set_limit(std::optional<std::size_t> limit);
  void reserve(std::size_t bytes);
  /// Only for a pool of a device.
  void enable_peer_access(device_id peer);

  enum class effort {
    /// Only what can go without any wait.
    at_once,
    /// Also waits for the device in the one way that disturbs no capture, if that gives more.
    sparing_captures,
    /// Also what has a fence to wait for. This disturbs no capture.
    await_fences,
    /// Also synchronises, if frameworks use the pool and it knows of no capture.
    synchronize_for_frameworks,
    /// Also synchronises contexts.
    synchronize,
  };
  struct trim_goal {
    std::size_t keep = 0;
    /// Only pages of more bytes go.
    std::size_t coarser_than = 0;
    /// Whether all idle host pages go too, and what was freed in a sleep.
    bool also_host = false;
  };
  /// Gives back pages until it holds no more than `keep`, and returns how much.
  std::size_t trim(trim_goal goal, effort how);
  /// Synchronises the pool's contexts, so that all freed memory is idle.
  void synchronize();

  // The steps of a sleep and of a wake, for a pool that maps pages. One thread makes them, and
  // nothing is allocated from the first to `end_sleep`. Each can be repeated after a failure.

  /// Waits for the device, and with `keep` copies the live bytes out. Throws `std::logic_error`
  /// during a capture, and `out_of_memory`. Then `end_sleep` takes it back.
  void begin_sleep(bool keep);
  void give_up_pages();
  /// Brings back the pages and what was saved. Throws `out_of_memory`. Then `give_up_pages` takes
  /// it back.
  void restore();
  void end_sleep() noexcept;
  void release_copy();
  /// Gives back what a sleeping pool holds for blocks that have been freed since.
  void release_freed_in_sleep();

  /// The starts of the live blocks that hold any of the addresses, which it removes from the set.
  [[nodiscard]] std::vector<std::uintptr_t> take_blocks_at(std::set<std::uintptr_t>& addresses);
  /// Waits for the device, and moves the blocks' pages to the host or to the device; or for null,
  /// all pages, while nothing is allocated. Returns the blocks' bytes that are there afterwards.
  std::size_t migrate(const std::vector<std::uintptr_t>* blocks, page_state target);

  /// Lets other processes import the block, until its free. Empty unless it is a live one.
  [[nodiscard]] std::optional<exported_block> export_block(std::uintptr_t address);
  /// Null unless that block is still live. Throws where its pages are not on the device.
  [[nodiscard]] std::shared_ptr<const import_hold> hold_for_import(std::uintptr_t address,
                                                                   const export_key& key);

  /// About the most memory that it has needed at once since the last call.
  [[nodiscard]] std::size_t take_demand();

  /// Ends the pool's life as an allocator; the blocks that are left count as freed on no stream.
  /// It can still be trimmed, and must be until it holds nothing.
  void close();
  [[nodiscard]] bool is_empty();

  /// Fences a stream that the caller was given and that doesn't capture, if it has a cache here.
  void fence(stream_id id);

 private:
  using cache_lock = std::unique_lock<stream_cache>;

  /// Zero bytes too, which wraps.
  static bool must_refuse(std::size_t bytes, std::size_t alignment) noexcept {
    return bytes - 1 >= block::max_bytes || alignment > block::max_bytes || driver::closed();
  }

  /// Locks the cache if it is sure to be the stream's.
  [[gnu::always_inline]] static bool lock_if_sure(stream_cache* guess, CUstream stream) noexcept {
    if (guess == nullptr || !guess->answers_to(stream)) return false;
    guess->lock();
    if (guess->answers_to(stream)) [[likely]] {
      return true;
    }
    guess->unlock();
    return false;
  }

  /// The stream's cache, locked; or null while it captures, or the handle stands for two streams.
  [[gnu::always_inline]] stream_cache* enter(CUstream stream, stream_cache* guess) {
    const stream_id id =
        driver::is_default_stream(stream) ? id_of_default(stream) : the_.identity.id_of(stream);
    if (id == stream_id::none) [[unlikely]] {
      return nullptr;
    }
    return &enter_by_id(stream, id, guess);
  }
  [[gnu::always_inline]] stream_cache& enter_by_id(CUstream stream, stream_id id,
                                                   stream_cache* guess) {
    // The handle's guess is there at once, where the id's takes two more loads after the queries.
    if (guess == nullptr || guess->id() != id) [[unlikely]] {
      guess = the_.streams.guess(id);
      if (guess == nullptr || guess->id() != id) return enter_slowly(stream, id);
    }
    guess->lock();
    if (guess->id() == id) [[likely]] {
      return *guess;
    }
    guess->unlock();
    return enter_slowly(stream, id);
  }

  // Whatever is given a cache named `own` gets it locked, and unlocks it.

  // warm_path.cpp
  stream_id id_of_default(CUstream stream);
  void* allocate_by_id(CUstream stream, std::size_t bytes, std::size_t alignment,
                       stream_cache* guess);
  void* allocate_in(stream_cache& own, std::size_t bytes, std::size_t alignment);
  void* allocate_large_in(stream_cache& own, std::size_t bytes, std::size_t alignment);
  void free_by_id(CUstream stream, std::uintptr_t address, stream_cache* guess) noexcept;
  void free_in(stream_cache& own, std::uintptr_t address) noexcept;

  // pool.cpp
  stream_cache& enter_slowly(CUstream stream, stream_id id);
  void tidy_for_large(stream_cache& locked, bool stream_ordered);
  void* allocate_from_heap(stream_cache& own, std::size_t bytes, std::size_t alignment,
                           bool stream_ordered);
  void* allocate_slowly(stream_cache& own, const request& wanted, bool stream_ordered);
  void* allocate_tracked(CUstream stream, std::size_t bytes, std::size_t alignment,
                         bool stream_ordered);
  block find(central_lock& lock, const request& wanted, const requester& who);
  using attempt = std::function<bool(shortage&)>;
  void insist(central_lock& lock, std::size_t bytes, const requester& who, const attempt& on_device,
              const attempt& on_host = {});
  void keep_tracked(tracked_block born, const requester& who);
  void note_live(const stream_cache& changed) noexcept;
  void* refuse(std::size_t bytes, std::size_t alignment);
  /// `is_allocation`: whether an overflow could have served it.
  [[noreturn]] void fail(central_lock& lock, std::size_t bytes, const shortage& why,
                         bool is_allocation = false);
  [[nodiscard]] std::size_t sufficient_overflow(std::size_t bytes) const;

  void settle(stream_cache& own) noexcept;
  void free_slowly(stream_cache& own, std::uintptr_t address) noexcept;
  bool free_synchronous_block(stream_cache& legacy, cache_lock& locked, std::uintptr_t address);
  bool adopt(stream_cache& taker, cache_lock& locked, std::uintptr_t address);
  void free_tracked(CUstream stream, std::uintptr_t address);
  void free_unordered(CUstream stream, std::uintptr_t address) noexcept;

  // upkeep.cpp
  void add_context(CUcontext context);
  std::size_t release_idle(const trim_goal& goal, central_lock& lock);

  // residency.cpp
  mapped_backing& mapped();
  void quiesce(const char* deed, central_lock& lock);
  void drop_freed_in_sleep(central_lock& lock);

  parts the_;
  /// Since `take_demand`: the most live bytes seen, and what the large zone held then.
  std::size_t recent_peak_ = 0;
  std::size_t large_zone_before_ = 0;
  alignas(64) spin_lock central_;
  /// Held by each step of a sleep or a wake. It comes before the backing's turn.
  std::mutex sleep_step_;
};

}  // namespace millpond
