#include <array>
#include <charconv>
#include <stdexcept>

#include "driver/scopes.hpp"
#include "pool/pool.hpp"

namespace millpond {
namespace {

// Keeps the time that a drain holds the locks to a few milliseconds.
constexpr std::size_t most_cached_blocks = 32768;

std::string not_a_block(std::uintptr_t address) {
  std::array<char, 16> digits{};
  char* const end = std::to_chars(digits.begin(), digits.end(), address, 16).ptr;
  return "0x" + std::string{digits.begin(), end} +
         " is not a live block of this pool: it was freed before, or never came from here";
}

}  // namespace

void pool::settle(lane& own) noexcept {
  const deferred_faults faults;
  const std::lock_guard released_first{own.lock, std::adopt_lock};
  try {
    if (!own.fence(fence_timing::prompt)) return;
    const bool overfull = stock_.host_ordered || own.cached_blocks() > most_cached_blocks;
    const bool hoards = own.hoards(stock_.budget.per_lane());
    const bool of_age = own.is_young() && own.fences.next() > own.comes_of_age;
    if (!overfull && !of_age && !hoards) return;
    // If the lock is busy, its holder or a later call takes the blocks.
    if (!stock_.lock.try_lock()) return;
    const std::lock_guard shared{stock_.lock, std::adopt_lock};
    if (of_age) stock_.set_young(own, false);
    if (overfull) stock_.flush(own, zone::small);
    if (overfull || hoards) stock_.flush(own, zone::large);
  } catch (...) {
    // The blocks stay unfenced, so only this stream can have them.
    report_current_exception();
  }
}

// The cache must grow; or the block was allocated on another stream, or is tracked, or is none.
void pool::free_slowly(lane& own, std::uintptr_t address) noexcept {
  CUstream stream = own.name.handle;
  try {
    lane_lock locked{own.lock, std::adopt_lock};
    if (own.find_live(address) == nullptr && !adopt_foreign(own, locked, address)) {
      return free_tracked(stream, address);
    }
    own.make_room_to_cache();
    locked.release();
  } catch (...) {
    return free_unordered(stream, address);
  }
  free_in(own, address);
}

// Moves a live block from the lane that has it. If none has, the lock is left released.
bool pool::adopt_foreign(lane& taker, lane_lock& locked, std::uintptr_t address) {
  taker.prepare();
  std::optional<block> moved;
  const auto take_from = [&](lane& other) {
    if (block* const live = other.find_live(address)) moved = other.remove_live(*live);
    return moved.has_value();
  };

  // Lanes have no lock order among them, so a second one can only be tried.
  if (lane* const likely = taker.supplier; likely != nullptr && likely->lock.try_lock()) {
    const std::lock_guard other{likely->lock, std::adopt_lock};
    take_from(*likely);
  }
  if (!moved) {
    const lane_pin pinned{taker};
    locked.unlock();
    lane* supplier = nullptr;
    {
      const std::lock_guard shared{stock_.lock};
      if (!stock_.tracked.contains(address)) {
        for (lane* each : stock_.lanes.bound()) {
          const std::lock_guard other{each->lock};
          supplier = each;
          if (take_from(*each)) break;
        }
      }
    }
    if (!moved) return false;
    locked.lock();
    taker.supplier = supplier != &taker ? supplier : nullptr;
    taker.prepare();
  }
  taker.add_live(*moved);
  return true;
}

void pool::free_tracked(CUstream stream, std::uintptr_t address) {
  const pool_lock lock{stock_.lock};
  tracked_entry* const freed = stock_.track(address);
  if (freed == nullptr) {
    return report_fault(error_kind::invalid_free, reinterpret_cast<void*>(address),
                        not_a_block(address));
  }
  if (free_into_capture(*freed, stream)) return;
  cover(*freed, {stream_name{stream}, stock_.identity.context_of(stream), freed->born_in});
  for (const block_user& other : freed->other_users) cover(*freed, other);
  park(*freed);
}

// Something threw in a free, so the block waits for fences that may come later, or for a trim.
void pool::free_unordered(CUstream stream, std::uintptr_t address) noexcept {
  const pool_lock lock{stock_.lock};
  report_current_exception(reinterpret_cast<void*>(address));
  try {
    tracked_entry* const freed = stock_.track(address);
    if (freed == nullptr) return;
    std::vector<block_user> users = freed->other_users;
    users.push_back({stream_name{stream}, stock_.identity.context_of(stream), std::nullopt});
    for (const block_user& user : users) {
      if (user.name.handle != CU_STREAM_LEGACY && user.name.is_of_this_thread()) {
        const capture* const joined = join_capture(user.name.handle, user.context);
        if (joined != nullptr) freed->uses.add(joined->graph);
      }
      cover_later(*freed, user);
    }
    park(*freed);
  } catch (...) {
    // A graph may be using the block, and would outlast a trim. So it stays live.
    report_current_exception(reinterpret_cast<void*>(address));
  }
}

// A block that never left its capture needs no fence: the end of the graph covers all its uses.
bool pool::free_into_capture(tracked_entry& freed, CUstream stream) {
  if (!freed.born_in || !freed.other_users.empty() ||
      stock_.identity.id_of(stream) != stream_id::none)
    return false;
  CUcontext context = stock_.identity.context_of(stream);
  capture* const joined = join_capture(stream, context);
  if (joined == nullptr || joined->id != freed.born_in) return false;

  capture_branch& branch = stock_.captures.branch_of(*joined, stream, context);
  if (!stock_.host_ordered) branch.mark_free();
  const block entry = freed.entry;
  stock_.release(entry.range, branch.owner(), 0, joined->graph);
  stock_.untrack(entry);
  return true;
}

// Makes the block wait for all that is queued on the stream.
void pool::cover(tracked_entry& freed, const block_user& user) {
  if (!user.name.is_of_this_thread()) return cover_later(freed, user);
  CUstream stream = user.name.handle;
  const driver::context_scope scope{user.context};
  if (const stream_id id = stock_.identity.id_of(stream); id != stream_id::none) {
    lane& used_on = stock_.lane_of(id, stream);
    const std::lock_guard locked{used_on.lock};
    freed.uses.add(used_on.owe_fence());
    used_on.fence(fence_timing::prompt);
    return;
  }
  const capture* const joined = join_capture(stream, user.context);
  if (joined != nullptr) freed.uses.add(joined->graph);
  // The stream may also have work on the block from before the capture.
  if (joined == nullptr || joined->id != user.got_in) cover_later(freed, user);
}

// The stream can't be fenced now. If the last lane with its name is ever fenced again, that lane's
// stream has had the name all along, and so is the one meant. If not, only a trim frees the block.
void pool::cover_later(tracked_entry& freed, const block_user& user) {
  lane* const last = stock_.lanes.find_last(user.name, user.context);
  lane& debtor = last != nullptr ? *last : stock_.unknown_lane(user.context);
  const std::lock_guard locked{debtor.lock};
  freed.uses.add(debtor.owe_fence());
}

void pool::park(tracked_entry& freed) {
  const block entry = freed.entry;
  stock_.parked.push_back({entry.range, entry.bytes(), freed.uses});
  stock_.untrack(entry);
}

capture* pool::join_capture(CUstream stream, CUcontext context) {
  const driver::context_scope scope{context};
  return stock_.captures.join(stream);
}

void pool::use_on(const void* pointer, CUstream stream) {
  if (pointer == nullptr) return;
  driver::require_open();
  const auto address = reinterpret_cast<std::uintptr_t>(pointer);
  const stream_id id = stock_.identity.id_of(stream);
  const bool captures = id == stream_id::none;

  const pool_lock lock{stock_.lock};
  // So that a free on another thread, or in a capture, finds a lane to owe the fence.
  if (!captures) stock_.lane_of(id, stream);
  tracked_entry* const shared = stock_.track(address);
  if (shared == nullptr) throw std::invalid_argument{"use_on: " + not_a_block(address)};
  block_user user{stream_name{stream}, stock_.identity.context_of(stream), std::nullopt};
  if (const capture* const joined = captures ? join_capture(stream, user.context) : nullptr) {
    shared->uses.add(joined->graph);
    // Only a block that is no older than the capture can't have been used before it.
    if (joined->id == shared->born_in) user.got_in = joined->id;
  }
  if (std::ranges::find(shared->other_users, user) == shared->other_users.end()) {
    shared->other_users.push_back(user);
  }
}

}  // namespace millpond
