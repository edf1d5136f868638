#include <stdexcept>

#include <millpond/size.hpp>

#include "driver/device.hpp"
#include "driver/scopes.hpp"
#include "pool/neighbours.hpp"
#include "pool/pool.hpp"

namespace millpond {

lane& pool::bind(CUstream stream, stream_id id) {
  fence_closed_pools(device_, id);
  for (;;) {
    lane* found = nullptr;
    {
      const pool_lock lock{stock_.lock};
      found = &stock_.lane_of(id, stream);
    }
    // Only now, since the error handler may have run when the pool's lock was released.
    found->lock.lock();
    if (found->id == id) return *found;
    found->lock.unlock();
  }
}

[[gnu::hot]] void* pool::allocate_idle(CUstream stream, std::size_t bytes, std::size_t alignment) {
  if (must_refuse(bytes, alignment)) {
    return refuse(bytes, alignment);
  }
  lane* const own = enter(stream, nullptr);
  if (own == nullptr) return allocate_in_capture(stream, bytes, alignment);
  return allocate_from_heap(*own, bytes, alignment, false);
}

[[gnu::hot]] void* pool::allocate_from_heap(lane& own, std::size_t bytes, std::size_t alignment,
                                            bool stream_ordered) {
  const need wanted{bytes, alignment};
  const deferred_faults faults;
  if (stock_.lock.try_lock()) {
    const std::lock_guard shared{stock_.lock, std::adopt_lock};
    lane_lock locked{own.lock, std::adopt_lock};
    if (wanted.where() == zone::large && stream_ordered) stock_.tidy_for_large(own);
    const owner_id owner = stream_ordered ? own.owner : owner_id::clean;
    const range_id found = stock_.best_fit(owner, wanted.where(), wanted.padded_bytes());
    if (found == range_id::none || stock_.must_pack(own, wanted)) {
      locked.release();
    } else {
      own.prepare();
      const extent place = stock_.place_in(found, wanted);
      own.add_live(
          stock_.describe(wanted, place.address, stock_.ranges.take(place, wanted.where())));
      stock_.note_live(own);
      return reinterpret_cast<void*>(place.address);
    }
  }
  return allocate_slowly(own, wanted, stream_ordered);
}

void* pool::allocate_slowly(lane& own, const need& wanted, bool stream_ordered) {
  lane_lock locked{own.lock, std::adopt_lock};
  own.prepare();
  const lane_pin pinned{own};
  locked.unlock();

  requester who{.caller = &own};
  if (stream_ordered) {
    who.own = own.owner;
    who.can_wait = true;
    if (own.name.handle == CU_STREAM_LEGACY) {
      const driver::context_scope scope{own.fences.context()};
      who.can_wait = driver::accepts_work(own.name.handle);
    }
  }

  const bool contended = !stock_.lock.try_lock();
  if (contended) stock_.lock.lock();
  pool_lock lock{stock_.lock, std::adopt_lock};
  if (contended) stock_.budget.note_contention(std::min(wanted.bytes, large_bytes));
  const block found = find(lock, wanted, who);

  const std::lock_guard relocked{own.lock};
  own.prepare();
  own.add_live(found);
  stock_.note_live(own);
  return reinterpret_cast<void*>(found.address());
}

void* pool::allocate_in_capture(CUstream stream, std::size_t bytes, std::size_t alignment) {
  const need wanted{bytes, alignment};
  CUcontext context = stock_.identity.context_of(stream);
  pool_lock lock{stock_.lock};
  capture* const joined = join_capture(stream, context);
  requester who;
  if (joined != nullptr && !stock_.host_ordered) {
    const capture_branch& branch = stock_.captures.branch_of(*joined, stream, context);
    if (stock_.ranges.free_bytes(branch.owner()) != 0) {
      branch.follow_frees();
      who.own = branch.owner();
    }
  }
  hold uses;
  if (joined != nullptr) uses.add(joined->graph);

  tracked_entry& born = stock_.track(find(lock, wanted, who));
  born.uses = std::move(uses);
  if (joined != nullptr) born.born_in = joined->id;
  stock_.budget.note_live(stock_.live_bytes());
  return reinterpret_cast<void*>(born.entry.address());
}

block pool::find(pool_lock& lock, const need& wanted, const requester& who) {
  if (wanted.bytes > stock_.budget.capacity()) {
    fail(wanted.requested, {stock_.budget.reason_beyond_capacity(), {}});
  }
  for (const effort how : {effort::at_once, effort::await_fences, effort::synchronize}) {
    const std::uint64_t pages_before = stock_.budget.pages_created();
    search attempt{stock_, lock, wanted, who};
    if (const std::optional<block> found = attempt.run()) {
      if (stock_.budget.pages_created() != pages_before && has_closed_pools()) {
        lock.without([this] { drain_closed_pools(device_, !moves_pages()); });
      }
      return *found;
    }
    // The last round only looks at what the one before it brought.
    if (attempt.why().reason == out_of_memory_reason::limit || how == effort::synchronize ||
        stock_.live_bytes() + wanted.bytes > stock_.budget.capacity()) {
      fail(wanted.requested, attempt.why());
    }
    lock.without([&] { trim_neighbours(*this, how); });
  }
  __builtin_unreachable();
}

void* pool::refuse(std::size_t bytes, std::size_t alignment) {
  if (bytes == 0) return nullptr;
  driver::require_open();
  if (alignment > block::max_bytes) {
    throw std::invalid_argument{"the alignment " + format_size(alignment) + " is not below 1 TiB"};
  }
  const pool_lock lock{stock_.lock};
  fail(bytes, {stock_.budget.reason_beyond_capacity(), "a block must be smaller than 1 TiB"});
}

void pool::fail(std::size_t bytes, const shortage& why) {
  const pool_usage usage = stock_.usage();
  throw out_of_memory{why.reason,
                      {.requested_bytes = bytes,
                       .device = device_,
                       .limit = stock_.budget.limit(),
                       .live_bytes = usage.live_bytes,
                       .held_bytes = usage.held_bytes,
                       .pending_bytes = usage.pending_bytes,
                       .unfenced_bytes = usage.unfenced_bytes,
                       .graph_bytes = usage.graph_bytes,
                       .largest_free_bytes = usage.largest_free_bytes,
                       .device_free_bytes = device_ ? driver::free_bytes(*device_) : 0,
                       .upstream_message = why.message}};
}

}  // namespace millpond
