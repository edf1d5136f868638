#include "pool/search.hpp"

#include <algorithm>

#include "driver/scopes.hpp"

namespace millpond {
namespace {

// Small blocks borrow this much at a time, so that they stay together.
constexpr std::size_t loan_bytes = 2 * mib;
// A cache's blocks from this size on are most of its bytes, and few of its hits.
constexpr std::size_t bulky_bytes = 192 * kib;
constexpr std::size_t most_idle_host_bytes = 256 * mib;
// Other threads can keep freeing, and taking what this one has waited for.
constexpr int most_rounds = 4096;

}  // namespace

std::optional<block> search::run() {
  if (who_.can_wait && stock_.must_pack(*who_.caller, wanted_)) {
    const auto runs = stock_.ranges.runs(large_bytes, usable(fence_timing::prompt));
    if (result found = from_runs(runs)) return found;
  }
  if (result found = fit()) return found;
  if (result found = without_waiting()) return found;
  if (result found = from_all_caches()) return found;
  return instead_of_failing();
}

search::result search::without_waiting() {
  // Small blocks stay cached while the pool can grow, within reason. A large one may close a hole.
  if (who_.caller != nullptr) {
    lane& own = *who_.caller;
    const std::lock_guard locked{own.lock};
    if (who_.own == owner_id::clean) {
      stock_.flush(own);
    } else if (is_small() && own.is_bloated(stock_.budget.per_lane())) {
      stock_.flush(own, zone::small, bulky_bytes);
      if (own.is_bloated(stock_.budget.per_lane())) stock_.flush(own, zone::small);
    } else if (!is_small() && own.caches_large()) {
      own.fence(fence_timing::late);
      stock_.flush(own, zone::large);
    }
  }
  collect();
  if (result found = fit()) return found;
  if (result found = grow(slack(is_small()), {})) return found;
  if (stock_.mover == nullptr || is_small()) return std::nullopt;
  return from_runs(stock_.ranges.runs(large_bytes, usable({})));
}

search::result search::from_all_caches() {
  if (result found = is_small() ? from_bulk_of_cache() : std::nullopt) return found;
  flush_own();
  if (result found = fit()) return found;
  stock_.flush_all();
  collect();
  if (result found = fit()) return found;

  constexpr patience waits = fence_timing::prompt;
  if (is_small()) {
    // Among chunks, a small block in a large one would keep all of that from going back.
    const bool borrows = stock_.mover != nullptr;
    if (result found = borrows ? borrow_from_large_zone({}) : std::nullopt) return found;
    if (result found = fit_others(waits)) return found;
    if (result found = borrows ? borrow_from_large_zone(waits) : std::nullopt) return found;
    return grow(unlimited, waits);
  }
  std::vector<extent> runs = stock_.ranges.runs(large_bytes, usable(waits));
  if (result found = from_runs(runs)) return found;
  if (stock_.host_ordered) release_outgrown_chunks();
  // The slack makes a few large pages, which save moving many small ones. With all that is missing
  // in the same step, a request that fails hasn't grown the pool.
  if (const std::size_t spare = slack(false); stock_.mover != nullptr && spare > 8 * mib) {
    const std::size_t missing = stock_.mover->plan(wanted_, runs).missing_bytes;
    if (stock_.memory->add(std::max(spare, missing), why_, lock_)) {
      runs = stock_.ranges.runs(large_bytes, usable(waits));
      if (result found = from_runs(runs)) return found;
    }
  }
  return move_pages(std::move(runs), large_bytes, waits);
}

search::result search::from_bulk_of_cache() {
  if (who_.caller == nullptr) return std::nullopt;
  {
    const std::lock_guard locked{who_.caller->lock};
    stock_.flush(*who_.caller, zone::small, bulky_bytes);
  }
  return fit();
}

search::result search::instead_of_failing() {
  constexpr patience waits = fence_timing::late;
  if (stock_.live_bytes() + wanted_.bytes > stock_.budget.capacity()) {
    why_.reason = stock_.budget.reason_beyond_capacity();
    return std::nullopt;
  }
  const bool has_chunks = stock_.mover == nullptr;
  for (int round = 0; round < most_rounds; ++round) {
    adopt_parked();
    std::vector<extent> runs = stock_.ranges.runs(0, usable(waits));
    if (result found = from_runs(runs)) return found;
    if (has_chunks) stock_.collect();
    const std::size_t held_before = stock_.budget.held();
    const std::uint64_t progress_before = stock_.progress();
    if (has_chunks) stock_.memory->release(0, lock_);
    if (result found = move_pages(std::move(runs), 0, waits)) return found;

    // Over chunks the lock has been released, so others may have changed things meanwhile. And
    // there, unlike with pages that move, a stream's wait doesn't make a pending chunk any use.
    const bool changed =
        has_chunks && (stock_.budget.held() != held_before || stock_.progress() != progress_before);
    const bool awaits_fences = has_chunks || !who_.can_wait;
    if (!changed && !stock_.memory->await_others(lock_) &&
        !(awaits_fences && stock_.await_fence(lock_))) {
      break;
    }
    flush_own();
    stock_.flush_all();
    collect();
  }
  return std::nullopt;
}

// Requests that keep growing would otherwise leave a chunk of each size pinned.
void search::release_outgrown_chunks() {
  const std::size_t idle = stock_.ranges.free_bytes(owner_id::clean);
  if (idle > std::max(2 * stock_.budget.peak_live(), most_idle_host_bytes)) {
    stock_.memory->release(0, lock_);
  }
}

search::result search::fit() {
  const range_id found = stock_.best_fit(who_.own, wanted_.where(), wanted_.padded_bytes());
  return found != range_id::none ? take(stock_.place_in(found, wanted_)) : std::nullopt;
}

search::result search::fit_others(patience waits) {
  const range_id found = best_fit(wanted_.where(), wanted_.padded_bytes(), waits);
  return found != range_id::none ? take(stock_.place_in(found, wanted_)) : std::nullopt;
}

search::result search::borrow_from_large_zone(patience waits) {
  const std::size_t bytes = wanted_.padded_bytes();
  const range_id found = best_fit(zone::large, bytes, waits);
  if (found == range_id::none) return std::nullopt;
  // A multiple of the request, since more of the same size are likely to follow.
  const std::size_t loan = std::max(loan_bytes / bytes, std::size_t{1}) * bytes;
  return take(stock_.place_in(stock_.ranges.lend(found, loan), wanted_));
}

search::result search::grow(std::size_t budget, patience waits) {
  const auto place = stock_.memory->grow(wanted_, budget, usable(waits), why_, lock_);
  return place ? take(*place) : std::nullopt;
}

search::result search::from_runs(const std::vector<extent>& runs) {
  const extent* best = nullptr;
  for (const extent& run : runs) {
    if (wanted_.place_in(run) && (best == nullptr || run.bytes < best->bytes)) best = &run;
  }
  if (best != nullptr) return take(*wanted_.place_in(*best));
  auto view = stock_.mover != nullptr ? stock_.mover->find_view(wanted_, runs) : std::nullopt;
  return view ? build(std::move(*view)) : std::nullopt;
}

search::result search::move_pages(std::vector<extent> runs, std::size_t least, patience waits) {
  if (stock_.mover == nullptr) return grow(unlimited, waits);
  for (;;) {
    // The small zone's pages are many, and are unlikely to be idle when the view is next wanted.
    std::vector<extent> coarse = runs;
    std::erase_if(
        coarse, [this](const extent& run) { return stock_.ranges[run.first].home == zone::small; });
    page_mover::layout chosen = stock_.mover->plan(wanted_, coarse);
    if (chosen.missing_bytes > slack(true) || least == 0) {
      chosen = stock_.mover->plan(wanted_, runs);
    }
    if (chosen.missing_bytes == 0) return build(std::move(chosen));
    // Where moving would save hardly anything, growing in place is cheaper.
    if (result found = grow(chosen.missing_bytes + large_bytes, waits)) return found;
    if (!stock_.memory->add(chosen.missing_bytes, why_, lock_)) return std::nullopt;
    runs = stock_.ranges.runs(least, usable(waits));
  }
}

search::result search::build(page_mover::layout chosen) {
  wait_for(chosen.pieces);
  // A view can be unmapped only once its fences are known to have passed.
  if (chosen.in == nullptr && who_.caller != nullptr) who_.caller->fences.poll();
  try {
    const auto [address, taken] = stock_.mover->build(wanted_, std::move(chosen));
    return stock_.describe(wanted_, address, taken);
  } catch (const driver::refusal& refusal) {
    why_ = stock_.budget.refused(refusal.what());
    return std::nullopt;
  }
}

search::result search::take(extent place) {
  wait_for({&place, 1});
  return stock_.describe(wanted_, place.address, stock_.ranges.take(place, wanted_.where()));
}

void search::flush_own() {
  if (who_.caller == nullptr) return;
  const std::lock_guard locked{who_.caller->lock};
  who_.caller->fence(fence_timing::late);
  stock_.flush(*who_.caller);
}

bool search::collect() {
  const bool uses_own = who_.caller != nullptr && who_.own == who_.caller->owner;
  return stock_.collect(uses_own ? who_.caller : nullptr, who_.can_wait);
}

// Once the caller's stream has waited for a parked block's fences, its own next one covers them.
void search::adopt_parked() {
  if (!who_.can_wait) return;
  std::vector<parked_block>& parked = stock_.parked;
  const auto adopted = std::ranges::partition(
      parked, [](const parked_block& block) { return !block.uses.can_be_awaited(); });
  if (adopted.empty()) return;
  for (const parked_block& block : adopted) wait_for(block.uses);

  const std::lock_guard locked{who_.caller->lock};
  const ticket after_all = who_.caller->owe_fence();
  if (!who_.caller->fence(fence_timing::late)) return;
  for (std::size_t count = adopted.size(); count > 0; --count) {
    stock_.release(parked.back().range, who_.own, after_all.fence, after_all);
    parked.pop_back();
  }
}

void search::wait_for(std::span<const extent> pieces) {
  hold uses;
  for (const extent& piece : pieces) {
    stock_.ranges.for_each_in(piece, [&](const range& each) {
      if (each.owner == who_.own || each.owner == owner_id::clean) return;
      uses.add(ticket{&stock_.lanes.owner_of(each)->fences, each.fence});
    });
  }
  wait_for(uses);
}

void search::wait_for(const hold& uses) {
  for (const ticket& use : uses.tickets()) {
    if (use.has_passed()) continue;
    const driver::context_scope scope{who_.caller->fences.context()};
    use.fences->covering(use.fence).event.hold_back(who_.caller->name.handle);
  }
}

// Lanes record fences without the pool's lock, and a walk over the heap needs one answer for each
// range. So the filter goes by what they had recorded when it was made.
range_filter search::usable(patience waits) const {
  for (lane* each : stock_.lanes.bound()) {
    const bool may_wait = waits && who_.can_wait;
    each->usable_fence =
        std::max(each->fences.passed(), may_wait ? each->fences.newest(*waits) : 0);
  }
  return [this](const range& each) {
    if (each.owner == owner_id::clean || each.owner == who_.own) return true;
    const lane* const other = stock_.lanes.owner_of(each);
    return other != nullptr && each.fence <= other->usable_fence;
  };
}

range_id search::best_fit(zone where, std::size_t bytes, patience waits) const {
  range_id best = stock_.best_fit(who_.own, where, bytes);
  if (best != range_id::none || !waits) return best;
  const range_filter is_usable = usable(waits);
  for (const lane* other : stock_.lanes.bound()) {
    const range_id found = stock_.ranges.best_fit(other->owner, where, bytes);
    if (found == range_id::none || !is_usable(stock_.ranges[found])) continue;
    if (best == range_id::none || stock_.ranges[found].bytes < stock_.ranges[best].bytes) {
      best = found;
    }
  }
  return best;
}

std::size_t search::slack(bool with_reserve) const noexcept {
  return stock_.budget.slack(stock_.live_bytes() + wanted_.bytes, with_reserve);
}

}  // namespace millpond
