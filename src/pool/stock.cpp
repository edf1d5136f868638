#include "pool/stock.hpp"

#include <algorithm>

#include "driver/scopes.hpp"

namespace millpond {
namespace {

// How many large blocks one stream must take in a row to count as being alone again.
constexpr std::size_t takes_of_rivalry = 1024;

}  // namespace

stock::stock(const pool_settings& settings, const backing_factory& make_backing)
    : host_ordered{settings.host_ordered},
      identity{settings.device ? driver::primary_context(*settings.device) : nullptr},
      budget{settings.bounds, host_ordered},
      lanes{ranges, host_ordered ? merge_rule::same_fence : merge_rule::own_and_clean},
      captures{ranges},
      memory{make_backing(ranges, budget)},
      mover{memory->mover()} {}

void stock::flush(lane& locked, zone which, std::size_t least_bytes) noexcept {
  const auto give_to_lane = [&](range_id block, fence_number fence) {
    try {
      release(block, locked.owner, fence, ticket{&locked.fences, fence});
    } catch (const std::bad_alloc&) {
      report_current_exception();
    }
  };
  locked.drain(
      which, least_bytes, [this](range_id block) { ranges.prefetch(block); }, give_to_lane);
}

void stock::flush(lane& locked) noexcept {
  flush(locked, zone::small);
  flush(locked, zone::large);
}

[[gnu::hot]] void stock::flush_large_unfenced(lane& locked) {
  // A view's addresses say nothing of where its pieces are at home.
  if (mover != nullptr && mover->has_blocks() &&
      locked.caches([this](range_id block) { return ranges[block].stitched; })) {
    locked.fence(fence_timing::late);
    return flush(locked, zone::large);
  }
  locked.drain_loosely(
      [&](range_id block, fence_number fence) { ranges.give(block, locked.owner, fence); });
}

// The parts of the lane's ranges that are unfenced only because they merged with a loose block.
std::vector<extent> stock::fenced_parts(const lane& locked) const {
  std::vector<extent> parts;
  if (locked.loose().empty()) return parts;
  std::vector<extent> loose = locked.loose();
  std::ranges::sort(loose, {}, &extent::address);
  ranges.for_each_free(locked.owner, 0, [&](range_id id, const range& free) {
    if (free.fence != locked.fences.next()) return;
    std::uintptr_t start = free.address;
    for (const extent& each : loose) {
      if (each.address >= free.end()) break;
      if (each.address > start) parts.push_back({id, start, each.address - start});
      start = std::max(start, each.end());
    }
    if (start < free.end()) parts.push_back({id, start, free.end() - start});
  });
  return parts;
}

[[gnu::hot]] void stock::tidy_for_large(lane& locked) {
  budget.note_large_take();
  // Among threads no round is like the last, and calls into the driver are dear.
  if (budget.is_contended()) return;
  if (locked.caches_large()) flush_large_unfenced(locked);
  const lane* const before = std::exchange(last_large_taker_, &locked);
  if (before != &locked && before != nullptr) {
    rivalry_left_ = takes_of_rivalry;
    budget.set_rivalry(true);
    collect();
  } else if (rivalry_left_ != 0) {
    budget.set_rivalry(--rivalry_left_ != 0);
  }
}

void stock::flush_all() {
  for (lane* each : lanes.bound()) {
    const std::lock_guard locked{each->lock};
    if (each->on_demand && each->lacks_fence()) {
      // Nobody will wait for a late fence, so it must not spread to what was freed before.
      ranges.clean_up(each->owner, each->fences.passed(), true);
      each->fence(fence_timing::late);
    }
    flush(*each);
    // From the top down, so that each part's range is still there.
    for (std::vector<extent> parts = fenced_parts(*each); !parts.empty(); parts.pop_back()) {
      ranges.backdate(parts.back(), each->fences.next() - 1);
    }
  }
}

bool stock::collect(const lane* except, bool can_wait) {
  bool gained = captures.collect();
  for (lane* each : lanes.bound()) {
    const bool has_ranges = each != except && ranges.free_bytes(each->owner) != 0;
    if (has_ranges || !parked.empty()) each->fences.poll();
    if (!has_ranges) continue;
    const bool is_late = each->fences.newest(fence_timing::prompt) != each->fences.recorded();
    gained |= ranges.clean_up(each->owner, each->fences.passed(),
                              !can_wait || (is_late && each->on_demand));
  }
  if (parked.empty() || progress_seen_by_parked_ == progress()) return gained;
  progress_seen_by_parked_ = progress();
  const auto release_if_ended = [this](const parked_block& block) {
    const bool ended = block.uses.has_ended();
    if (ended) release(block.range, owner_id::clean, 0);
    return ended;
  };
  return std::erase_if(parked, release_if_ended) != 0 || gained;
}

bool stock::await_fence(pool_lock& held) {
  // The lane with the most to give, as the others' streams may be stuck behind this thread.
  lane* best = nullptr;
  std::size_t best_bytes = 0;
  for (lane* each : lanes.bound()) {
    if (!each->fences.is_pending()) continue;
    std::size_t bytes = ranges.free_bytes(each->owner);
    for (const parked_block& block : parked) {
      if (!block.uses.can_be_awaited()) continue;
      for (const ticket& use : block.uses.tickets()) {
        if (use.fences == &each->fences && !use.has_passed()) bytes += block.bytes;
      }
    }
    if (bytes > best_bytes) {
      best = each;
      best_bytes = bytes;
    }
  }
  if (best == nullptr) return false;

  const lane_pin pinned{*best};
  const timeline::mark& next = best->fences.covering(best->fences.passed() + 1);
  const fence_number fence = next.fence;
  held.without([&] {
    const driver::relaxed_capture_scope relaxed;
    next.event.synchronize();
  });
  best->fences.set_passed(fence);
  return true;
}

std::size_t stock::live_bytes() noexcept {
  lanes_live_bytes_ = 0;
  for (lane* each : lanes.bound()) lanes_live_bytes_ += each->reported_bytes = each->live_bytes();
  return lanes_live_bytes_ + tracked_bytes_;
}

}  // namespace millpond
