#include "trace/pytorch/profile_events.hpp"

#include <algorithm>
#include <array>
#include <cctype>
#include <cmath>
#include <iterator>
#include <optional>
#include <utility>

#include <nlohmann/json.hpp>

#include "support/printable.hpp"
#include "trace/devices.hpp"
#include "trace/limits.hpp"
#include "trace/pytorch/json_buffer.hpp"
#include "trace/pytorch/profile.hpp"
#include "trace/pytorch/snapshot.hpp"
#include "trace/trace_error.hpp"

namespace millpond::trace {
namespace {

enum class json_key : std::uint8_t {
  // Of an event. The first five may be texts.
  name,
  ph,
  cat,
  pid,
  tid,
  ts,
  dur,
  args,
  // Of its arguments.
  device_type,
  device_id,
  address,
  bytes,
  total,
  reserved,
  sequence,
  forward_thread,
  // Of the file.
  events,
  base_time,
  segments,
  other
};

constexpr auto json_keys = std::to_array<std::string_view>(
    {"name", "ph", "cat", "pid", "tid", "ts", "dur", "args", "Device Type", "Device Id", "Addr",
     "Bytes", "Total Allocated", "Total Reserved", "Sequence number", "Fwd thread id",
     "traceEvents", "baseTimeNanoseconds", "segments"});

// A long double holds any 64-bit integer exactly.
using json_number = long double;

class event_collector final : public nlohmann::json_sax<nlohmann::json> {
 public:
  event_collector(json_buffer& buffer, profile_events& result) : buffer_{buffer}, result_{result} {}

  bool null() override { return skip(); }
  bool boolean(bool /*value*/) override { return skip(); }
  bool binary(binary_t& /*value*/) override { return skip(); }
  bool number_integer(std::int64_t value) override { return take(static_cast<json_number>(value)); }
  bool number_unsigned(std::uint64_t value) override {
    return take(static_cast<json_number>(value));
  }
  bool number_float(double value, const std::string& /*text*/) override { return take(value); }

  bool string(std::string& value) override {
    if (key_ <= json_key::tid) texts_.at(index(key_)).assign(value, 0, max_part_bytes);
    return skip();
  }

  bool key(std::string& text) override {
    const auto [first, end] = depth_ == 1  ? std::pair{json_key::events, json_key::other}
                              : in_event() ? std::pair{json_key::name, json_key::device_type}
                              : in_arguments_ && depth_ == event_depth_ + 1
                                  ? std::pair{json_key::device_type, json_key::events}
                                  : std::pair{json_key::other, json_key::other};
    skip();
    for (std::size_t at = index(first); at != index(end); ++at) {
      if (json_keys.at(at) == text) key_ = static_cast<json_key>(at);
    }
    if (key_ == json_key::segments) has_segments_ = true;
    return true;
  }

  bool start_object(std::size_t /*size*/) override {
    if (in_event()) in_arguments_ = key_ == json_key::args;
    descend();
    if (in_event()) {
      for (std::string& text : texts_) text.clear();
      numbers_.fill(std::nullopt);
    }
    return true;
  }

  bool end_object() override {
    if (in_event()) finish_event();
    --depth_;
    if (in_event()) in_arguments_ = false;
    return true;
  }

  bool start_array(std::size_t /*size*/) override {
    if (depth_ == 0 || key_ == json_key::events) event_depth_ = depth_ + 2;
    descend();
    return true;
  }

  bool end_array() override {
    if (depth_-- + 1 == event_depth_) event_depth_ = 0;
    return true;
  }

  bool parse_error(std::size_t taken, const std::string& token,
                   const nlohmann::json::exception& /*error*/) override {
    const std::string where = std::to_string(buffer_.place());
    // The library counts the end of the text as one more byte.
    if (taken > buffer_.since_restart()) {
      throw trace_error{"its JSON is cut off at byte " + where +
                        "; was the job stopped while it wrote, or the copy?"};
    }
    if (skip_garbled_event()) return false;
    constexpr std::size_t shown = 40;
    throw trace_error{"its JSON is invalid at byte " + where + ", after " +
                      excerpt(token.substr(token.size() - std::min(token.size(), shown)))};
  }

  void check_kind() const {
    if (!result_.memory.empty()) return;
    if (has_segments_) {
      throw trace_error{std::string{"it is a snapshot as JSON, and only its pickle is read; "} +
                        snapshot_advice};
    }
    throw trace_error{std::string{has_phases_
                                      ? "it is a profile with no memory events; "
                                      : "it is JSON with no \"traceEvents\" of the profiler; "} +
                      profile_advice};
  }

 private:
  static std::size_t index(json_key key) { return static_cast<std::size_t>(key); }
  [[nodiscard]] bool in_event() const noexcept { return depth_ != 0 && depth_ == event_depth_; }
  [[nodiscard]] const std::string& text(json_key key) const { return texts_.at(index(key)); }
  [[nodiscard]] std::optional<json_number> number(json_key key) const {
    return numbers_.at(index(key));
  }

  bool skip() {
    buffer_.note_token();
    key_ = json_key::other;
    return true;
  }

  void descend() {
    skip();
    if (++depth_ <= max_nesting) return;
    throw trace_error{"its JSON is above the limit of " + std::to_string(max_nesting) +
                      " levels of nesting"};
  }

  // Many versions of the profiler leave quotes and control characters in a name as they are. This
  // goes on to the next event, and has the text start anew there. It refuses to pass a memory
  // event, or zeros, which show damage to the file.
  bool skip_garbled_event() {
    if (event_depth_ == 0 || depth_ < event_depth_ || is_memory()) return false;
    const std::string event_start = R"({"ph":)";
    std::string passed;
    while (!passed.ends_with(event_start)) {
      const int next = buffer_.sbumpc();
      if (next == EOF || next == 0 || passed.ends_with(R"("Bytes")")) return false;
      if (std::isspace(next) == 0) passed += static_cast<char>(next);
    }
    buffer_.restart_with((event_depth_ == 2 ? "[" : R"({"traceEvents":[)") + event_start);
    depth_ = event_depth_ = 0;
    in_arguments_ = false;
    count_event();
    if (result_.garbled++ == 0) result_.first_garbled = count_;
    return skip();
  }

  bool take(json_number value) {
    if (key_ == json_key::base_time && value > 0 && value < INT64_MAX) {
      result_.base_time = static_cast<std::int64_t>(value);
    } else if (key_ < json_key::events) {
      numbers_.at(index(key_)) = value;
    }
    return skip();
  }

  [[noreturn]] void refuse(json_key key, const std::string& fault) const {
    throw trace_error{"entry " + std::to_string(count_) + ": \"" +
                      std::string{json_keys.at(index(key))} + "\" " + fault};
  }

  [[nodiscard]] json_number needed(json_key key, json_number least, std::uint64_t most) const {
    const auto value = number(key);
    if (!value) refuse(key, "is missing or no number");
    if (*value < least || *value > static_cast<json_number>(most)) {
      refuse(key, "is out of range; the limit is " + std::to_string(most));
    }
    return *value;
  }

  [[nodiscard]] std::uint64_t figure(json_key key) const {
    const json_number value = number(key).value_or(-1);
    return value >= 0 && value <= max_block_bytes ? static_cast<std::uint64_t>(value)
                                                  : history_entry::unknown;
  }

  static std::int64_t nanoseconds(json_number microseconds) {
    return std::llround(std::clamp<json_number>(microseconds, 0, max_microseconds) * 1000);
  }

  // Older files write a thread's id as a number in some events, and as a text in others.
  [[nodiscard]] std::string id_text(json_key key) const {
    const auto value = number(key);
    if (!value) return text(key);
    return std::to_string(std::llround(std::clamp<json_number>(*value, -1e18L, 1e18L)));
  }

  std::uint16_t thread() {
    const auto [place, is_new] =
        threads_.try_emplace({id_text(json_key::pid), id_text(json_key::tid)}, threads_.size());
    if (threads_.size() > max_threads) {
      throw trace_error{"it has more threads than the limit of " + std::to_string(max_threads)};
    }
    if (is_new) result_.processes.push_back(result_.names.add(place->first.first));
    return static_cast<std::uint16_t>(place->second);
  }

  [[nodiscard]] bool is_failure() const { return text(json_key::name) == "[OutOfMemory]"; }
  [[nodiscard]] bool is_memory() const {
    return text(json_key::name) == "[memory]" || is_failure();
  }

  void count_event() {
    if (++count_ <= max_profile_events) return;
    throw trace_error{"it has more events than the limit of " + std::to_string(max_profile_events)};
  }

  void finish_event() {
    count_event();
    has_phases_ = has_phases_ || !text(json_key::ph).empty();
    if (text(json_key::ph) == "X") {
      add_range();
    } else if (is_memory()) {
      add_memory(is_failure());
    }
  }

  void add_range() {
    const std::string& kind = text(json_key::cat);
    const bool is_python = kind == "python_function";
    const auto start = number(json_key::ts);
    const auto length = number(json_key::dur);
    if (!start || !length ||
        (!is_python && kind != "cpu_op" && kind != "user_annotation" && kind != "Operator")) {
      return;
    }
    profile_range range{
        {nanoseconds(*start), nanoseconds(*start + *length)},
        result_.names.add(text(json_key::name)),
        thread(),
        is_python,
        kind == "user_annotation" || text(json_key::name).starts_with(detail::optimizer_step_mark)};
    if (number(json_key::sequence).value_or(-1) >= 0) {
      range.phase = number(json_key::forward_thread) > 0 ? phase::backward : phase::forward;
    }
    result_.ranges.push_back(range);
  }

  void add_memory(bool failed) {
    const std::uint64_t most = failed ? max_live_bytes : max_block_bytes;
    const json_number bytes = needed(json_key::bytes, -static_cast<json_number>(most), most);
    memory_event event;
    history_entry& entry = event.entry;
    entry.time = nanoseconds(needed(json_key::ts, 0, max_microseconds));
    entry.bytes = static_cast<std::uint64_t>(std::abs(bytes));
    if (number(json_key::address)) {
      // The profiler writes an address as a signed number.
      const json_number address = needed(json_key::address, INT64_MIN, UINT64_MAX);
      entry.address = static_cast<std::uint64_t>(address < 0 ? address + 0x1p64L : address);
    }
    entry.number = count_;
    entry.stream = thread();
    entry.action = failed      ? log_action::allocate_failure
                   : bytes < 0 ? log_action::free
                               : log_action::allocate;
    event.total = figure(json_key::total);
    // The host's allocator reserves nothing.
    const bool on_host = needed(json_key::device_type, 0, UINT8_MAX) == 0;
    if (!on_host) entry.held = figure(json_key::reserved);
    const int device =
        on_host ? host_device
                : std::max(0, static_cast<int>(needed(json_key::device_id, -1, max_devices - 1)));
    if (entry.bytes != 0) result_.memory[device].push_back(event);
  }

  json_buffer& buffer_;
  profile_events& result_;
  std::size_t depth_ = 0;
  // The depth inside an event, while their list is open.
  std::size_t event_depth_ = 0;
  bool in_arguments_ = false;
  bool has_segments_ = false;
  bool has_phases_ = false;
  json_key key_ = json_key::other;
  std::array<std::string, 5> texts_;
  std::array<std::optional<json_number>, json_keys.size()> numbers_;
  std::uint32_t count_ = 0;
  std::map<std::pair<std::string, std::string>, std::size_t> threads_;
};

}  // namespace

profile_events read_profile_events(text_input& input, const progress_callback& progress) {
  profile_events result;
  // Some versions of the profiler write stray bytes in the names of Python calls.
  input.replace_invalid_bytes();
  json_buffer buffer{input, progress};
  event_collector collector{buffer, result};
  // The library stops at each garbled event.
  while (!nlohmann::json::sax_parse(std::istreambuf_iterator<char>{&buffer},
                                    std::istreambuf_iterator<char>{}, &collector)) {
  }
  collector.check_kind();
  return result;
}

}  // namespace millpond::trace
