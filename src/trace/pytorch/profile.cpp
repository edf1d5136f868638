#include "trace/pytorch/profile.hpp"

#include <algorithm>
#include <set>
#include <utility>

#include "trace/devices.hpp"
#include "trace/pytorch/categories.hpp"
#include "trace/pytorch/profile_events.hpp"
#include "trace/pytorch/profile_pairing.hpp"
#include "trace/pytorch/profile_scopes.hpp"

namespace millpond::trace {
namespace {

// Wraps around where the total is too small to be true.
std::uint64_t total_before(const memory_event& event) {
  if (event.entry.action == log_action::allocate) return event.total - event.entry.bytes;
  return event.total + (event.entry.action == log_action::free ? event.entry.bytes : 0);
}

bool has_true_total(const memory_event& event) {
  return event.total != history_entry::unknown &&
         (event.entry.action != log_action::allocate || event.total >= event.entry.bytes);
}

// Writes a device's history so that its live bytes are PyTorch's own total at every event. The
// profiler misses what is older than it, and what happens on threads that it doesn't watch.
class total_keeper {
 public:
  total_keeper(device_history& device, const std::deque<memory_event>& events)
      : device_{device},
        has_totals_{std::ranges::all_of(events, has_true_total)},
        next_address_{events.size() + 1},
        has_free_(next_address_),
        is_live_(next_address_) {
    for (const memory_event& event : events) {
      if (event.entry.action == log_action::free) has_free_[event.entry.address] = true;
    }
  }

  void run(std::deque<memory_event>& events, const std::vector<history_entry>& unpaired) {
    const std::uint64_t first_total = has_totals_ ? total_before(events.front()) : UINT64_MAX;
    std::vector<history_entry> older;
    for (const history_entry& block : unpaired) {
      if (block.bytes > first_total - live_) continue;
      older.push_back(block);
      is_live_[block.address] = true;
      live_ += block.bytes;
    }
    if (has_totals_ && live_ < first_total) {
      older.push_back(make_filler(first_total - live_));
      device_.notes.gaps.emplace_back(
          "Memory that is older than the profile, and not freed in it, counts as one block.");
    }
    // Each is dropped once it is copied, since both lists may be long.
    for (; !events.empty(); events.pop_front()) take(events.front());
    device_.open_with(std::move(older), history_entry::unknown);
  }

  [[nodiscard]] bool has_totals() const noexcept { return has_totals_; }
  [[nodiscard]] std::uint64_t jumps() const noexcept { return jumps_; }

 private:
  // By size and address.
  using block_set = std::set<std::pair<std::uint64_t, std::uint64_t>>;

  void take(const memory_event& event) {
    const history_entry& entry = event.entry;
    const bool is_free = entry.action == log_action::free;
    const bool is_unlisted = is_free && !is_live_[entry.address];
    if (has_totals_) reach(is_unlisted ? event.total : total_before(event), entry);
    if (is_unlisted) return;
    if (entry.action == log_action::allocate) {
      is_live_[entry.address] = true;
      live_ += entry.bytes;
      if (!has_free_[entry.address]) never_freed_.emplace(entry.bytes, entry.address);
    } else if (is_free) {
      live_ -= entry.bytes;
    }
    device_.entries.push_back(entry);
  }

  void reach(std::uint64_t total, const history_entry& at) {
    if (live_ == total) return;
    ++jumps_;
    const auto append = [&](history_entry entry) {
      entry.time = at.time;
      entry.held = at.held;
      entry.number = at.number;
      device_.entries.push_back(entry);
    };
    while (live_ > total && !(fillers_.empty() && never_freed_.empty())) {
      const std::uint64_t excess = live_ - total;
      const auto match = never_freed_.lower_bound({excess, 0});
      const bool matches = match != never_freed_.end() && match->first == excess;
      block_set& from = matches || fillers_.empty() ? never_freed_ : fillers_;
      auto block = from.lower_bound({excess, 0});
      if (block == from.end()) --block;
      append({.address = block->second, .bytes = block->first, .action = log_action::free});
      live_ -= block->first;
      from.erase(block);
    }
    if (live_ < total) append(make_filler(total - live_));
  }

  history_entry make_filler(std::uint64_t bytes) {
    fillers_.emplace(bytes, next_address_);
    live_ += bytes;
    return {.address = next_address_++, .bytes = bytes};
  }

  device_history& device_;
  bool has_totals_;
  std::uint64_t next_address_;
  std::vector<bool> has_free_;
  std::vector<bool> is_live_;
  std::uint64_t live_ = 0;
  // Nameless blocks that stand for what the profile doesn't list.
  block_set fillers_;
  block_set never_freed_;
  std::uint64_t jumps_ = 0;
};

void read_profile_device(int id, std::deque<memory_event>& events, history& result) {
  device_history& device = result.devices[id];
  device.notes.has_addresses = std::ranges::all_of(events, [](const memory_event& event) {
    return event.entry.address != 0 || event.entry.action == log_action::allocate_failure;
  });
  const std::vector<history_entry> unpaired =
      device.notes.has_addresses ? pair_by_address(events) : pair_by_size(events, result.names);
  for (memory_event& event : events) {
    if (event.entry.action == log_action::allocate_failure) event.entry.address = 0;
  }
  total_keeper keeper{device, events};
  keeper.run(events, unpaired);

  device.notes.gaps.emplace_back(
      id == host_device ? "A profile has no streams."
                        : "A profile has no streams, and its sizes are rounded up by PyTorch.");
  if (!keeper.has_totals()) {
    device.notes.gaps.emplace_back(
        "It has no totals, so older blocks count only if it frees them: the true peak may be "
        "higher.");
  }
  if (keeper.jumps() != 0) {
    result.warnings.push_back(
        device_name(id) + ": PyTorch's total changes " + std::to_string(keeper.jumps()) +
        " times with no event, as on a thread that isn't profiled; the live bytes follow the "
        "total, but whose they are is uncertain");
  }
  if (device.notes.has_addresses) return assign_categories(device);
  device.notes.gaps.emplace_back(
      "It has no addresses, so no lifetimes or categories. Where a free may be of several blocks "
      "of one size, they keep only the scope that they share.");
}

}  // namespace

history read_profile(text_input& input, const progress_callback& progress) {
  profile_events events = read_profile_events(input, progress);
  history result;
  result.format = file_format::profile;
  result.streams = {0};
  result.base_time = events.base_time;
  result.file_bytes = input.bytes().count();
  if (events.garbled != 0) {
    result.warnings.push_back(
        "entry " + std::to_string(events.first_garbled) +
        " is invalid JSON, as PyTorch writes for some names; such entries are left out (" +
        std::to_string(events.garbled) + " in all), so a scope or a call may be missing");
  }
  const std::vector<time_span> steps = place_requests(events, result.names);
  for (auto& [id, list] : events.memory) {
    result.devices[id].optimizer_steps = steps;
    read_profile_device(id, list, result);
  }
  return result;
}

}  // namespace millpond::trace
