#include "trace/script.hpp"

#include <algorithm>
#include <fstream>
#include <utility>

#include "trace/byte_input.hpp"
#include "trace/limits.hpp"
#include "trace/tally.hpp"

namespace millpond::trace {
namespace {

class script_writer {
 public:
  script_writer(const block_reader& reader, const script_options& options)
      : reader_{&reader}, options_{&options} {}

  void take(const block_event& event, std::uint64_t live_bytes) {
    switch (event.action) {
      case log_action::allocate: allocate(event, live_bytes); break;
      case log_action::free: append(event, operation_kind::free); break;
      case log_action::allocate_failure: repeat_failure(event, live_bytes); break;
    }
  }

  script finish(const device_figures& device) && {
    for (const block_event& block : reader_->live_blocks()) {
      if (block.device != device.id) continue;
      append(block, operation_kind::free);
      ++result_.leftover_count;
    }
    if (options_->sink) hand_over(device.id);
    result_.device = device;
    result_.skipped_rows = skipped_failures_.count();
    skipped_failures_.warn(result_.warnings, "skipped an allocate that failed in the recorded run");
    return std::move(result_);
  }

 private:
  void allocate(const block_event& event, std::uint64_t live_bytes) {
    append(event, operation_kind::allocate);
    ++result_.pair_count;
    result_.slot_count = std::max<std::size_t>(result_.slot_count, event.slot + std::size_t{1});
    result_.peak_live_bytes = std::max(result_.peak_live_bytes, live_bytes);
  }

  void repeat_failure(block_event event, std::uint64_t live_bytes) {
    if (!options_->repeat_failures || event.bytes == 0 || event.bytes >= hopeless_bytes) {
      return skipped_failures_.add(event.line);
    }
    event.slot = static_cast<std::uint32_t>(reader_->slot_count());
    allocate(event, live_bytes + event.bytes);
    append(event, operation_kind::free);
    ++result_.failure_count;
    result_.last_failure_line = event.line;
  }

  void append(const block_event& event, operation_kind kind) {
    if (event.stream >= stream_indices_.size()) {
      stream_indices_.resize(event.stream + std::size_t{1});
    }
    std::optional<std::uint16_t>& stream = stream_indices_[event.stream];
    if (!stream) {
      stream = static_cast<std::uint16_t>(result_.streams.size());
      result_.streams.push_back(reader_->log().streams()[event.stream]);
    }
    result_.operations.push_back({event.bytes, event.slot, *stream, kind});
    result_.lines.push_back(event.line);
    constexpr std::size_t batch_size = 4096;
    if (options_->sink && result_.operations.size() == batch_size) hand_over(event.device);
  }

  void hand_over(int device) {
    options_->sink(device, result_);
    result_.operations.clear();
    result_.lines.clear();
  }

  const block_reader* reader_;
  const script_options* options_;
  script result_;
  // The log's streams are numbered again, since one that only skipped rows name needs no stream.
  std::vector<std::optional<std::uint16_t>> stream_indices_;
  tally skipped_failures_;
};

}  // namespace

script read_script(std::istream& input, const script_options& options) {
  block_reader reader{input, options.progress};
  std::vector<script_writer> writers;
  while (const auto event = reader.next()) {
    const std::size_t index = reader.device_index();
    if (index == writers.size()) writers.emplace_back(reader, options);
    if (options.device.value_or(event->device) != event->device) continue;
    writers[index].take(*event, reader.devices()[index].live_bytes);
  }

  script result;
  std::vector<std::string> warnings = reader.warnings();
  if (const auto index = choose_device(reader.devices(), options.device, warnings)) {
    result = std::move(writers[*index]).finish(reader.devices()[*index]);
  }
  result.skipped_rows += reader.skipped_rows();
  result.warnings.insert(result.warnings.begin(), warnings.begin(), warnings.end());
  return result;
}

script load_script(const std::string& path) {
  std::ifstream file;
  return read_script(open_input(path, file));
}

}  // namespace millpond::trace
