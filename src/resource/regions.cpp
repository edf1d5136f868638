// Sleep, wake and migration, over all pools of the process.

#include <algorithm>
#include <exception>
#include <stdexcept>

#include <millpond/host_pages.hpp>
#include <millpond/region.hpp>

#include "caller/stack_trace.hpp"
#include "resource/subpool_set.hpp"
#include "support/scope_exit.hpp"

namespace millpond {
namespace {

struct set_member {
  subpool_set* set;
  subpool* part;
};

/// One at a time has the process's pages changed. It takes the regions' gates by name.
class residency_turn {
 public:
  residency_turn() {
    driver::require_open();
    static auto* const mutex = new std::mutex;
    lock_ = std::unique_lock{*mutex};
  }

  /// Keeps allocations out of the regions from now on.
  void close(std::span<region* const> regions) {
    for (region* each : regions) {
      if (!gates_.contains(each)) gates_.emplace(each, each->gate);
    }
  }

  /// The subpools that pass the filter.
  template <class Filter>
  std::vector<set_member> find(Filter wanted) {
    std::vector<set_member> found;
    for (std::shared_ptr<subpool_set>& set : all_subpool_sets()) {
      for (subpool* each : set->members()) {
        if (wanted(*each)) found.push_back({set.get(), each});
      }
      sets_.push_back(std::move(set));
    }
    return found;
  }

  std::vector<set_member> find_in(std::span<region* const> regions) {
    close(regions);
    return find([&](const subpool& each) {
      // One that has fallen back to chunks has refused every block.
      return each.half != nullptr && each.core->moves_pages() &&
             std::ranges::find(regions, each.half->whole) != regions.end();
    });
  }

 private:
  // They end in the reverse order: a pool dies, and the handler runs, under no lock.
  deferred_faults faults_;
  std::vector<std::shared_ptr<subpool_set>> sets_;
  std::unique_lock<std::mutex> lock_;
  std::map<region*, std::unique_lock<std::shared_mutex>> gates_;
};

std::vector<region*> named_or_all(const std::vector<std::string>& names) {
  return names.empty() ? all_regions() : regions_named(names);
}

std::vector<region*> those_that(std::vector<region*> regions, bool sleep) {
  std::erase_if(regions, [sleep](const region* each) { return each->is_asleep != sleep; });
  return regions;
}

/// For a step back, whose failure must not hide the one that caused it.
template <class Undo>
void quietly(Undo undo) noexcept {
  try {
    undo();
  } catch (...) {
    report_current_exception();
  }
}

// Nothing is given up until all is saved, so a failure loses nothing.
void save_all(std::span<const set_member> members) {
  try {
    for (const auto& [set, each] : members) {
      each->top->suspend();
      each->core->begin_sleep(each->half->keep);
      // Only now has the last work ended, whose marks are about to be dropped.
      if (!each->half->keep) each->top->suspend();
    }
  } catch (...) {
    for (const set_member& each : members) {
      each.part->core->end_sleep();
      each.part->top->resume(true);
      quietly([&] { each.part->core->release_copy(); });
    }
    throw;
  }
}

// Each is told, whatever befalls another: until then, what is freed in it can't be released.
void give_up_all(std::span<const set_member> members) {
  std::exception_ptr failure;
  for (const set_member& each : members) {
    try {
      each.part->core->give_up_pages();
    } catch (...) {
      if (!failure) failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

void restore_all(std::span<const set_member> members) {
  subpool_set* asking = nullptr;
  const auto step_back = [&] {
    for (const set_member& each : members) quietly([&] { each.part->core->give_up_pages(); });
  };
  try {
    for (const auto& [set, each] : members) {
      asking = set;
      each->core->restore();
    }
  } catch (const out_of_memory& error) {
    step_back();
    if (asking != nullptr) asking->fail(error);
    throw;
  } catch (...) {
    step_back();
    throw;
  }
}

std::size_t migrate(const set_member& in, const std::vector<std::uintptr_t>* blocks,
                    page_state target) {
  const scope_exit finish{[&] {
    in.part->top->resume(true);
    in.part->top->note(residency_change::migrated);
  }};
  in.part->top->suspend();
  try {
    return in.part->core->migrate(blocks, target);
  } catch (const out_of_memory& error) {
    in.set->fail(error);
  }
}

std::size_t migrate(const block_selection& what, page_state target) {
  residency_turn turn;
  const std::vector<region*> named = regions_named(what.regions);
  for (const region* each : named) each->require_awake("moved");
  const std::vector<set_member> whole = turn.find_in(named);

  std::set<std::uintptr_t> addresses;
  for (const void* each : what.blocks) addresses.insert(reinterpret_cast<std::uintptr_t>(each));
  addresses.erase(0);
  std::vector<std::pair<set_member, std::vector<std::uintptr_t>>> in_part;
  for (const set_member& each : turn.find([](const subpool& /*each*/) { return true; })) {
    std::vector<std::uintptr_t> blocks = each.part->core->take_blocks_at(addresses);
    if (blocks.empty() || std::ranges::count(whole, each.part, &set_member::part) != 0) continue;
    if (each.part->half != nullptr) each.part->half->whole->require_awake("moved");
    in_part.emplace_back(each, std::move(blocks));
  }
  if (!addresses.empty()) {
    throw std::invalid_argument{address_text(reinterpret_cast<const void*>(*addresses.begin())) +
                                " is in no live block of a device_pool"};
  }

  std::size_t arrived = 0;
  for (const set_member& each : whole) arrived += migrate(each, nullptr, target);
  for (const auto& [each, blocks] : in_part) arrived += migrate(each, &blocks, target);
  return arrived;
}

}  // namespace

void sleep(const std::vector<std::string>& names) {
  residency_turn turn;
  const std::vector<region*> named = named_or_all(names);
  turn.close(named);
  const std::vector<region*> awake = those_that(named, false);
  const std::vector<set_member> falling = turn.find_in(awake);
  // Those that sleep already may have kept pages through a fault of the driver's.
  const std::vector<set_member> all = turn.find_in(named);
  save_all(falling);
  for (region* each : awake) each->is_asleep = true;
  const scope_exit tell{[&] {
    for (const set_member& each : falling) each.part->top->note(residency_change::slept);
  }};
  give_up_all(all);
}

void wake(const std::vector<std::string>& names, wake_options options) {
  residency_turn turn;
  const std::vector<region*> named = named_or_all(names);
  turn.close(named);
  const std::vector<region*> asleep = those_that(named, true);
  const std::vector<set_member> rising = turn.find_in(asleep);
  restore_all(rising);
  for (const auto& [set, each] : rising) {
    each->core->end_sleep();
    each->top->resume(each->half->keep);
    each->top->note(residency_change::woke);
  }
  for (region* each : asleep) each->is_asleep = false;
  if (options.retain) return;
  // The regions are awake whatever happens here, and the next wake tries again.
  for (const set_member& each : turn.find_in(named))
    quietly([&] { each.part->core->release_copy(); });
}

std::vector<region_usage> regions() {
  std::vector<region_usage> table;
  if (driver::closed()) return table;
  std::map<const region*, std::size_t> rows;
  for (const region* each : all_regions()) {
    rows[each] = table.size();
    table.push_back({.name = each->name(), .asleep = each->is_asleep});
  }
  for (const std::shared_ptr<subpool_set>& set : all_subpool_sets()) {
    for (subpool* each : set->members()) {
      if (each->half == nullptr || !rows.contains(each->half->whole)) continue;
      region_usage& row = table[rows[each->half->whole]];
      const pool_usage usage = each->top->usage();
      row.live_blocks += usage.live_blocks;
      row.live_bytes += usage.live_bytes;
      row.held_bytes += usage.held_bytes;
      row.host_bytes += usage.host_bytes;
      row.saved_bytes += usage.saved_bytes;
    }
  }
  return table;
}

std::size_t move_to_host(const block_selection& what) { return migrate(what, page_state::on_host); }

std::size_t move_to_device(const block_selection& what) {
  return migrate(what, page_state::on_device);
}

}  // namespace millpond
