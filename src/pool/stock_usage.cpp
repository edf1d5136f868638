// Where the stock's memory is.

#include "pool/stock.hpp"

namespace millpond {

pool_usage stock::usage() {
  pool_usage usage;
  for (lane* each : lanes.bound()) {
    each->fences.poll();
    const std::lock_guard locked{each->lock};
    usage.live_blocks += each->live_blocks();
    usage.live_bytes += each->live_bytes();
    count_idle(*each, usage);
  }
  usage.live_blocks += tracked.size();
  usage.live_bytes += tracked_bytes_;
  usage.graph_bytes = captures.held_bytes();
  for (const parked_block& block : parked) {
    if (block.uses.has_live_graph()) {
      usage.graph_bytes += block.bytes;
    } else if (!block.uses.has_ended()) {
      (block.uses.is_recorded() ? usage.pending_bytes : usage.unfenced_bytes) += block.bytes;
    }
  }
  const auto is_available = [this](const range& each) {
    return each.owner == owner_id::clean || lanes.owner_of(each) != nullptr;
  };
  for (const extent& run : ranges.runs(0, is_available)) {
    usage.largest_free_bytes = std::max(usage.largest_free_bytes, run.bytes);
  }
  usage.held_bytes = budget.held();
  usage.peak_held_bytes = budget.peak_held();
  usage.pages_created = budget.pages_created();
  usage.pages_moved = budget.pages_moved();
  usage.fences_recorded = lanes.events_recorded();
  return usage;
}

void stock::count_idle(lane& each, pool_usage& usage) {
  const auto count = [&](fence_number fence, std::size_t bytes) {
    if (fence <= each.fences.passed()) return;
    (fence <= each.fences.recorded() ? usage.pending_bytes : usage.unfenced_bytes) += bytes;
  };
  each.for_each_cached([&](const cached_block& item) {
    count(item.fence, item.bytes());
    usage.largest_free_bytes = std::max(usage.largest_free_bytes, item.bytes());
  });
  ranges.for_each_free(each.owner, 0,
                       [&](range_id /*id*/, const range& free) { count(free.fence, free.bytes); });
  for (const extent& part : fenced_parts(each)) {
    usage.unfenced_bytes -= part.bytes;
    count(each.fences.next() - 1, part.bytes);
  }
}

}  // namespace millpond
