#include "trace/pytorch/snapshot.hpp"

#include <algorithm>
#include <map>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "trace/devices.hpp"
#include "trace/limits.hpp"
#include "trace/pytorch/annotations.hpp"
#include "trace/pytorch/categories.hpp"
#include "trace/pytorch/pickle.hpp"
#include "trace/pytorch/snapshot_stacks.hpp"
#include "trace/trace_error.hpp"

namespace millpond::trace {
namespace {

// What the segments show, which is the state after the last entry.
struct final_state {
  std::map<std::uint64_t, history_entry> blocks;
  // Freed, but still in use on another stream.
  std::unordered_set<std::uint64_t> pending;
  std::uint64_t held = 0;
  // millpond gives each tensor a segment of its own, and the rest of its pool one at address 0.
  bool is_of_millpond = false;
  std::span<const pickle::value> trace;
  std::vector<annotation> annotations;
};

// Makes a device's entries agree with each other and with its segments.
class snapshot_pairing {
 public:
  explicit snapshot_pairing(device_history& device) : device_{device} {}

  void take(history_entry entry) {
    if (entry.action == log_action::allocate) {
      std::uint64_t& live = live_[entry.address];
      if (live != 0) free_unlisted(entry, live);
      live = entry.bytes;
    } else if (entry.action == log_action::free) {
      const auto [place, is_older] = live_.try_emplace(entry.address, entry.bytes);
      if (is_older)
        older_.push_back({.address = entry.address, .bytes = entry.bytes, .stream = entry.stream});
      entry.bytes = std::exchange(place->second, 0);
      if (entry.bytes == 0) {
        ++misfits_;
        return;
      }
    }
    device_.entries.push_back(entry);
  }

  // Gives the number of blocks whose allocate or free is missing.
  std::uint64_t finish(const final_state& end, std::uint64_t first_held) {
    for (const auto& [address, block] : end.blocks) {
      const auto known = live_.extract(address);
      if (!known) older_.push_back(block);
      if (known && known.mapped() == 0) ++misfits_;
    }
    for (const auto& [address, bytes] : live_) misfits_ += bytes != 0 ? 1 : 0;
    std::ranges::sort(older_, {}, &history_entry::address);
    device_.open_with(std::move(older_), first_held);
    return misfits_;
  }

 private:
  void free_unlisted(history_entry entry, std::uint64_t bytes) {
    entry.action = log_action::free;
    entry.bytes = bytes;
    device_.entries.push_back(entry);
    ++misfits_;
  }

  device_history& device_;
  // Every address so far, with 0 for one that is free.
  std::unordered_map<std::uint64_t, std::uint64_t> live_;
  std::vector<history_entry> older_;
  std::uint64_t misfits_ = 0;
};

class snapshot_parser {
 public:
  snapshot_parser(const pickle& data, history& result)
      : data_{data}, result_{result}, stacks_{data, result.names}, budget_{data.item_count()} {}

  void run() {
    const pickle::value root = data_.root();
    // `torch.cuda.memory_snapshot()` gives the segments alone.
    const auto listed = data_.items(root);
    const bool is_bare = !listed.empty() && is_list(data_.find(listed.front(), "blocks"));
    const pickle::value segments = is_bare ? root : data_.find(root, "segments");
    if (!is_list(segments)) {
      throw trace_error{std::string{"it is a pickle with no list of \"segments\"; "} +
                        snapshot_advice};
    }
    for (const pickle::value segment : visit(segments))
      read_segment(segment, state_of(number_or_zero(segment, "device")));
    // Pinned memory, where the job asked for its history.
    for (const pickle::value segment : visit(data_.find(root, "host_segments")))
      read_segment(segment, states_[host_device]);
    if (const auto entries = visit(data_.find(root, "host_traces")); !entries.empty())
      states_[host_device].trace = entries;
    std::uint64_t ordinal = 0;
    for (const pickle::value trace : visit(data_.find(root, "device_traces"))) {
      if (!is_list(trace)) throw trace_error{"its \"device_traces\" is no list of lists"};
      if (const auto entries = visit(trace); !entries.empty()) state_of(ordinal).trace = entries;
      ++ordinal;
    }
    for (const pickle::value each : visit(data_.find(root, "external_annotations"))) {
      const std::uint64_t device = std::min(number_or_zero(each, "device"), max_devices);
      const auto state = states_.find(static_cast<int>(device));
      if (state == states_.end()) continue;
      state->second.annotations.push_back(
          {time_of(each), name_in(each, "name"), name_in(each, "stage") == "START"});
    }
    for (auto& [id, state] : states_) read_device(id, state);
  }

 private:
  static bool is_list(pickle::value object) { return object.is(pickle::kind::list); }

  // A small file could refer to one long list a million times.
  std::span<const pickle::value> visit(pickle::value list) {
    const auto items = data_.items(list);
    if (items.size() > budget_) throw trace_error{"its lists are repeats of each other"};
    budget_ -= items.size();
    return items;
  }

  [[nodiscard]] std::string_view name_in(pickle::value dict, std::string_view key) const {
    return data_.text(data_.find(dict, key)).substr(0, max_part_bytes);
  }

  [[nodiscard]] std::uint64_t number_or_zero(pickle::value dict, std::string_view key) const {
    return data_.number(data_.find(dict, key)).value_or(0);
  }

  [[nodiscard]] std::uint64_t needed(pickle::value dict, const char* key,
                                     std::uint64_t most) const {
    const auto number = data_.number(data_.find(dict, key));
    if (number && *number <= most) return *number;
    const std::string place =
        entry_ == 0 ? "a segment or its block" : "entry " + std::to_string(entry_);
    throw trace_error{place + ": \"" + key + "\" is " +
                      (number ? "above the limit of " + std::to_string(most)
                              : "missing, negative or no whole number")};
  }

  [[nodiscard]] std::int64_t time_of(pickle::value dict) const {
    return static_cast<std::int64_t>(std::min(number_or_zero(dict, "time_us"), max_microseconds)) *
           1000;
  }

  final_state& state_of(std::uint64_t ordinal) {
    if (ordinal < max_devices) return states_[static_cast<int>(ordinal)];
    throw trace_error{"it has more devices than the limit of " + std::to_string(max_devices)};
  }

  std::uint16_t stream_of(pickle::value dict) {
    const std::uint64_t handle = number_or_zero(dict, "stream");
    const auto [place, is_new] = streams_.try_emplace(handle, streams_.size());
    if (streams_.size() > max_streams) {
      throw trace_error{"it has more streams than the limit of " + std::to_string(max_streams)};
    }
    if (is_new) result_.streams.push_back(handle);
    return static_cast<std::uint16_t>(place->second);
  }

  void read_segment(pickle::value segment, final_state& state) {
    state.held += needed(segment, "total_size", max_block_bytes);
    std::uint64_t address = needed(segment, "address", UINT64_MAX);
    state.is_of_millpond |= address == 0;
    for (const pickle::value block : visit(data_.find(segment, "blocks"))) {
      // Before PyTorch 2.1 a block has no address, and the rest of its facts are in a history.
      address = data_.number(data_.find(block, "address")).value_or(address);
      const auto past = data_.items(data_.find(block, "history"));
      const pickle::value facts = past.empty() ? block : past.front();
      const std::uint64_t size = needed(block, "size", max_block_bytes);
      const std::uint64_t asked =
          number_or_zero(facts, past.empty() ? "requested_size" : "real_size");
      const std::string_view status = name_in(block, "state");
      if (status.starts_with("active") && size != 0) {
        history_entry& live =
            state.blocks[address] = {.address = address,
                                     .bytes = asked != 0 ? std::min(asked, size) : size,
                                     .stream = stream_of(segment)};
        stacks_.describe(data_.find(facts, "frames"), live);
        if (status != "active_allocated") state.pending.insert(address);
      }
      address += size;
    }
  }

  // PyTorch counts a block's requested bytes until its free completes, but `skip_actions` may have
  // left those entries out.
  std::string_view choose_free(final_state& state) const {
    std::size_t requests = 0;
    for (const pickle::value item : state.trace) {
      const std::string_view action = name_in(item, "action");
      if (action == "free_completed") return action;
      if (action == "free_requested") ++requests;
    }
    if (requests <= state.pending.size()) return "free_completed";
    for (const std::uint64_t address : state.pending) state.blocks.erase(address);
    return "free_requested";
  }

  history_entry read_entry(pickle::value item, log_action action) {
    const bool failed = action == log_action::allocate_failure;
    history_entry entry{.address = failed ? 0 : needed(item, "addr", UINT64_MAX),
                        .bytes = needed(item, "size", failed ? max_live_bytes : max_block_bytes),
                        .number = entry_,
                        .stream = stream_of(item),
                        .action = action};
    if (action == log_action::free) return entry;
    stacks_.describe(data_.find(item, "frames"), entry);
    entry.scope = result_.names.add(name_in(item, "user_metadata"));
    return entry;
  }

  // Undoes the changes of the segments, from the end. They may have been left out too.
  std::uint64_t find_first_held(const final_state& state) {
    if (state.is_of_millpond && !state.trace.empty()) return history_entry::unknown;
    std::uint64_t held = state.held;
    for (entry_ = static_cast<std::uint32_t>(state.trace.size()); entry_ != 0; --entry_) {
      held -= held_change(state.trace[entry_ - 1]);
      if (held > max_live_bytes) return history_entry::unknown;
    }
    return state.held != 0 || !state.trace.empty() ? held : history_entry::unknown;
  }

  // A fall wraps around.
  [[nodiscard]] std::uint64_t held_change(pickle::value item) const {
    const std::string_view action = name_in(item, "action");
    const bool rises = action == "segment_alloc" || action == "segment_map";
    if (!rises && action != "segment_free" && action != "segment_unmap") return 0;
    const std::uint64_t size = needed(item, "size", max_block_bytes);
    return rises ? size : 0 - size;
  }

  void read_device(int id, final_state& state) {
    device_history& device = result_.devices[id];
    const std::string_view free_action = choose_free(state);
    const std::uint64_t first_held = find_first_held(state);
    snapshot_pairing pairing{device};
    std::uint64_t held = first_held;
    std::int64_t time = 0;
    entry_ = 0;
    for (const pickle::value item : state.trace) {
      ++entry_;
      const std::string_view action = name_in(item, "action");
      if (action.empty())
        throw trace_error{"entry " + std::to_string(entry_) + " has no \"action\""};
      if (held != history_entry::unknown) held += held_change(item);
      const bool is_free = action == free_action || action == "free";
      if (!is_free && action != "alloc" && action != "oom") continue;
      history_entry entry = read_entry(item, is_free           ? log_action::free
                                             : action == "oom" ? log_action::allocate_failure
                                                               : log_action::allocate);
      entry.time = time = std::max(time, time_of(item));
      entry.held = held;
      if (action == "oom")
        device.notes.free_at_failure = data_.number(data_.find(item, "device_free"));
      if (entry.bytes != 0) pairing.take(entry);
    }
    if (const std::uint64_t misfits = pairing.finish(state, first_held); misfits != 0) {
      result_.warnings.push_back(
          device_name(id) + ": the history lacks the allocate or the free of " +
          std::to_string(misfits) +
          " blocks, so its figures may be wrong; was it made with skip_actions?");
    }
    if (state.is_of_millpond && first_held == history_entry::unknown) {
      device.notes.gaps.emplace_back(
          "It was made on millpond, where only a recording shows what the pool held over time.");
    }
    find_phases(device, std::move(state.annotations));
  }

  void find_phases(device_history& device, std::vector<annotation> annotations) {
    const auto has_site = [](const history_entry& entry) {
      return entry.number != 0 && entry.site != 0;
    };
    if (std::ranges::any_of(device.entries, has_site)) {
      // Autograd's own threads are the ones that have no Python frames.
      for (history_entry& entry : device.entries) {
        if (entry.number == 0 || entry.action == log_action::free || entry.phase != phase::unknown)
          continue;
        entry.phase = phase::backward;
        entry.site = result_.names.add("(no frames, as in the backward pass)");
      }
    } else if (std::ranges::none_of(device.entries, &history_entry::site)) {
      device.notes.gaps.emplace_back(
          "It has no frames, so no call sites: torch.cuda.memory._record_memory_history() adds "
          "them.");
    }
    apply_annotations(std::move(annotations), device, result_.names);
    assign_categories(device);
  }

  const pickle& data_;
  history& result_;
  snapshot_stacks stacks_;
  std::uint64_t budget_;
  std::map<int, final_state> states_;
  std::unordered_map<std::uint64_t, std::size_t> streams_;
  // The one being read, from 1.
  std::uint32_t entry_ = 0;
};

}  // namespace

history read_snapshot(byte_input& input, const progress_callback& progress) {
  history result;
  snapshot_parser{pickle{input, progress}, result}.run();
  result.file_bytes = input.count();
  return result;
}

}  // namespace millpond::trace
