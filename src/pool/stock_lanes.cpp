// How streams get and lose their lanes, and where their blocks go then.

#include "pool/stock.hpp"

namespace millpond {
namespace {

constexpr fence_number fences_of_youth = 256;
constexpr std::size_t least_lanes_before_retiring = 32;

}  // namespace

lane& stock::lane_of(stream_id id, CUstream handle) {
  if (lane* const found = lanes.find(id)) return *found;
  CUcontext context = identity.context_of(handle);
  const bool lasts = identity.is_lasting(context);
  if (lanes.bound().size() >= std::max(lanes_before_retiring_, least_lanes_before_retiring)) {
    retire_lanes(false);
  }
  lane& fresh = lanes.bind(id, handle, context);
  const std::lock_guard locked{fresh.lock};
  // Another context's stream stays young: its context may be gone by the time of a trim.
  fresh.comes_of_age = lasts ? fresh.fences.next() + fences_of_youth : ~fence_number{0};
  if (identity.is_home(context) && handle == CU_STREAM_LEGACY) fresh.direct = handle;
  return fresh;
}

lane& stock::unknown_lane(CUcontext context) {
  const stream_id id = stream_identity::unknown_in(context);
  lane* const found = lanes.find(id);
  return found != nullptr ? *found : lanes.bind(id, nullptr, context);
}

void stock::set_young(lane& locked, bool young) noexcept {
  if (locked.is_young() == young) return;
  locked.set_young(young);
  budget.set_sharers(young ? --old_lanes_ : ++old_lanes_);
}

void stock::retire_lanes(bool all) {
  for (std::size_t index = lanes.bound().size(); index-- > 0;) retire(*lanes.bound()[index], all);
  lanes_before_retiring_ = 2 * lanes.bound().size();
}

// A stream that turns out to be alive gets a new lane, and its blocks are still found in `tracked`.
void stock::retire(lane& each, bool even_if_busy) {
  constexpr std::size_t few_blocks = 64;
  const std::lock_guard locked{each.lock};
  const std::pair activity{each.fences.next(), each.live_bytes()};
  const bool idle = std::exchange(each.last_seen, activity) == activity;
  const bool cheap = each.live_blocks() <= few_blocks && (even_if_busy || each.is_young());
  if (!cheap && (even_if_busy || !idle)) return;
  if (each.pins != 0 || each.declarations != 0 || each.lacks_fence()) return;
  each.fences.poll();
  if (each.fences.passed() + 1 != each.fences.next()) return;

  flush(each);
  ranges.clean_up(each.owner, each.fences.passed());
  track_all(each);
  each.shrink();
  lanes_live_bytes_ -= std::exchange(each.reported_bytes, 0);
  set_young(each, true);
  lanes.unbind(each);
}

tracked_entry* stock::track(std::uintptr_t address) {
  if (const auto found = tracked.find(address); found != tracked.end()) return &found->second;
  for (lane* each : lanes.bound()) {
    const std::lock_guard locked{each->lock};
    if (block* const live = each->find_live(address)) {
      tracked_entry& moved = track(*live);
      each->remove_live(*live);
      return &moved;
    }
  }
  return nullptr;
}

tracked_entry& stock::track(const block& entry) {
  tracked_entry& added = tracked[entry.address()];
  added.entry = entry;
  tracked_bytes_ += entry.requested();
  return added;
}

void stock::track_all(lane& locked) {
  for (const block& live : locked.list_live()) {
    track(live);
    locked.remove_live(*locked.find_live(live.address()));
  }
}

void stock::untrack(const block& entry) noexcept {
  tracked_bytes_ -= entry.requested();
  tracked.erase(entry.address());
}

}  // namespace millpond
