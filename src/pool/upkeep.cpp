#include <algorithm>
#include <set>

#include "driver/device.hpp"
#include "driver/memory.hpp"
#include "pool/neighbours.hpp"
#include "pool/pool.hpp"

namespace millpond {

pool_usage pool::usage() {
  driver::require_open();
  const pool_lock lock{stock_.lock};
  return stock_.usage();
}

detail::page_counters pool::pages() {
  driver::require_open();
  const pool_lock lock{stock_.lock};
  return stock_.budget.taken();
}

void pool::set_limit(std::optional<std::size_t> limit) {
  driver::require_open();
  {
    const pool_lock lock{stock_.lock};
    stock_.budget.set_limit(limit);
  }
  if (limit) trim(*limit, effort::await_fences);
}

void pool::reset_peak() {
  driver::require_open();
  const pool_lock lock{stock_.lock};
  stock_.budget.reset_peak_held();
}

void pool::reserve(std::size_t bytes) {
  driver::require_open();
  pool_lock lock{stock_.lock};
  if (bytes > stock_.budget.capacity() || bytes >= heap::address_limit) {
    fail(bytes, {stock_.budget.reason_beyond_capacity(), {}});
  }
  shortage why;
  for (bool asked_others = false; stock_.budget.held() < bytes; asked_others = true) {
    if (stock_.memory->add(bytes - stock_.budget.held(), why, lock)) return;
    if (asked_others || why.reason == out_of_memory_reason::limit) fail(bytes, why);
    lock.without([this] { trim_neighbours(*this, effort::await_fences); });
  }
}

void pool::enable_peer_access(device_id peer) {
  driver::require_open();
  if (peer == device_) return;
  driver::require_peers(*device_, peer);
  const pool_lock lock{stock_.lock};
  try {
    stock_.memory->enable_peer_access(peer);
  } catch (const driver::refusal& refusal) {
    throw cuda_error{CUDA_ERROR_OUT_OF_MEMORY, refusal.what()};
  }
}

std::size_t pool::trim(std::size_t keep, effort how) {
  driver::require_open();
  pool_lock lock{stock_.lock};
  std::size_t released = 0;
  const auto release_is_enough = [&] {
    stock_.collect();
    const std::size_t before = stock_.budget.held();
    stock_.memory->release(keep, lock);
    released += surplus(before, stock_.budget.held());
    return stock_.budget.held() <= keep;
  };

  if (stock_.budget.held() <= keep) return 0;
  stock_.flush_all();
  if (how == effort::at_once && stock_.mover == nullptr) {
    // Giving a chunk back waits for the device, which is known to be busy.
    stock_.collect();
    const auto is_pending = [this](const lane* each) {
      return stock_.ranges.free_bytes(each->owner) != 0;
    };
    if (std::ranges::any_of(stock_.lanes.bound(), is_pending)) return 0;
  }
  if (!release_is_enough() && how != effort::at_once) {
    // Bounded, since other threads may go on freeing.
    for (std::size_t waits = 32 * stock_.lanes.bound().size(); waits > 0; --waits) {
      if (!stock_.await_fence(lock)) break;
      stock_.collect();
    }
    if (!release_is_enough() && how == effort::synchronize) {
      synchronize_contexts(lock);
      release_is_enough();
    }
  }
  if (how == effort::synchronize) stock_.retire_lanes(true);
  if (released != 0) stock_.budget.start_over(stock_.live_bytes());
  return released;
}

// The one way to learn of streams that may be gone, and to hasten the end of a graph's launches.
void pool::synchronize_contexts(pool_lock& lock) {
  std::vector<ticket> covered;
  std::set<CUcontext> contexts;
  if (stock_.usage().graph_bytes != 0) contexts.insert(stock_.identity.default_context());
  for (lane* each : stock_.lanes.bound()) {
    const std::lock_guard locked{each->lock};
    const fence_number issued = each->fences.next() - 1;
    // An earlier trim may have issued a fence with no event, and then failed.
    const bool has_gap = issued > std::max(each->fences.recorded(), each->fences.passed());
    if (!each->lacks_fence() && !has_gap) continue;
    covered.push_back({&each->fences, each->assume_fence()});
    contexts.insert(each->fences.context());
  }
  lock.without([&] {
    for (CUcontext context : contexts) driver::synchronize(context);
  });
  for (const ticket& each : covered) each.fences->set_passed(each.fence);
  stock_.flush_all();
}

void pool::close() {
  const pool_lock lock{stock_.lock};
  std::set<CUcontext> contexts{stock_.identity.default_context()};
  for (lane* each : stock_.lanes.bound()) {
    if (!device_) contexts.insert(each->fences.context());
    each->declarations = 0;
    update_trust(*each);
    const std::lock_guard locked{each->lock};
    stock_.track_all(*each);
  }
  // Any stream may still be working on a block that was never freed.
  while (!stock_.tracked.empty()) {
    tracked_entry& left = stock_.tracked.begin()->second;
    for (CUcontext context : contexts) cover_later(left, {stream_name{}, context, std::nullopt});
    park(left);
  }
}

bool pool::is_empty() {
  const pool_lock lock{stock_.lock};
  return stock_.budget.held() == 0;
}

void pool::fence(stream_id id) {
  const pool_lock lock{stock_.lock};
  if (lane* const found = stock_.lanes.find(id)) {
    const std::lock_guard locked{found->lock};
    found->fence(fence_timing::late);
  }
}

}  // namespace millpond
