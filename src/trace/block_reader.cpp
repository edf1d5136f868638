#include "trace/block_reader.hpp"

#include <algorithm>
#include <utility>

#include "trace/cells.hpp"
#include "trace/limits.hpp"
#include "trace/trace_error.hpp"

namespace millpond::trace {

block_reader::block_reader(std::istream& input, progress_callback progress)
    : log_{input}, progress_{std::move(progress)}, thread_column_{log_.find_column("Thread")} {}

std::optional<block_event> block_reader::next() {
  constexpr std::uint64_t rows_per_call = 1 << 14;
  while (const auto row = log_.next()) {
    if (++rows_ % rows_per_call == 0 && progress_) progress_(rows_, log_.bytes_read());
    const auto event = row->action == log_action::allocate ? on_allocate(*row)
                       : row->action == log_action::free   ? on_free(*row)
                                                           : block_event{*row};
    if (!event) continue;
    count(*event);
    return event;
  }
  return std::nullopt;
}

void block_reader::count(const block_event& event) {
  if (devices_.empty() || devices_[device_index_].id != event.device) {
    const auto known = std::ranges::find(devices_, event.device, &device_figures::id);
    device_index_ = static_cast<std::size_t>(known - devices_.begin());
    if (known == devices_.end()) devices_.push_back({.id = event.device});
  }
  device_figures& device = devices_[device_index_];
  if (device.in_opening) watch_opening(event, device);
  ++device.events;
  switch (event.action) {
    case log_action::allocate:
      device.live_bytes += event.bytes;
      device.peak_live_bytes = std::max(device.peak_live_bytes, device.live_bytes);
      break;
    case log_action::free: device.live_bytes -= event.bytes; break;
    case log_action::allocate_failure:
      ++device.failures;
      device.last_failure_line = event.line;
      break;
  }
}

// A flight recorder's opening rows are allocates with no Held. That shows once a row has one, or
// at once where their thread is 0.
void block_reader::watch_opening(const block_event& event, device_figures& device) {
  const bool may_be_earlier = event.action == log_action::allocate && log_.lacks_held();
  if (may_be_earlier && log_.cell(thread_column_) == "0") {
    device.earlier_blocks = device.events + 1;
  } else if (!may_be_earlier || device.earlier_blocks != 0) {
    if (event.held) device.earlier_blocks = device.events;
    device.in_opening = false;
  }
}

std::optional<block_event> block_reader::on_allocate(const log_row& row) {
  if (row.bytes == 0) {
    if (row.pointer != 0) ++empty_blocks_[row.pointer];
    empty_rows_.add(row.line);
    return std::nullopt;
  }
  block_event event{row};
  if (row.pointer == 0) {
    event.action = log_action::allocate_failure;
    return event;
  }
  check_limits(row);

  if (idle_slots_.empty()) idle_slots_.push_back(slot_count_++);
  event.slot = idle_slots_.back();
  const auto [place, is_new] = live_.try_emplace({row.pointer, row.device}, event);
  if (!is_new) {
    throw trace_error{row.line, format_address(row.pointer) +
                                    " is allocated again, but the block of line " +
                                    std::to_string(place->second.line) +
                                    " was not freed; are rows missing, sorted, or from two logs?"};
  }
  idle_slots_.pop_back();
  live_bytes_ += row.bytes;
  return event;
}

std::optional<block_event> block_reader::on_free(const log_row& row) {
  const auto empty = row.bytes == 0 ? empty_blocks_.find(row.pointer) : empty_blocks_.end();
  if (row.pointer == 0 || empty != empty_blocks_.end()) {
    if (empty != empty_blocks_.end() && --empty->second == 0) empty_blocks_.erase(empty);
    empty_rows_.add(row.line);
    return std::nullopt;
  }
  const auto block = live_.find({row.pointer, row.device});
  if (block == live_.end()) {
    unknown_frees_.add(row.line);
    return std::nullopt;
  }

  block_event event{row, block->second.slot};
  event.bytes = block->second.bytes;
  if (event.bytes != row.bytes) other_sizes_.add(row.line);
  idle_slots_.push_back(event.slot);
  live_bytes_ -= event.bytes;
  live_.erase(block);
  return event;
}

void block_reader::check_limits(const log_row& row) const {
  if (row.bytes > max_block_bytes) {
    throw trace_error{row.line, "Size " + std::to_string(row.bytes) + " is above the limit of " +
                                    std::to_string(max_block_bytes) + " bytes"};
  }
  if (live_bytes_ + row.bytes > max_live_bytes) {
    throw trace_error{row.line,
                      "more bytes are live than the limit of " + std::to_string(max_live_bytes)};
  }
  if (live_.size() == max_live_blocks) {
    throw trace_error{row.line,
                      "more blocks are live than the limit of " + std::to_string(max_live_blocks)};
  }
}

std::vector<block_event> block_reader::live_blocks() const {
  std::vector<block_event> blocks;
  blocks.reserve(live_.size());
  for (const auto& [key, block] : live_) blocks.push_back(block);
  std::ranges::sort(blocks, {}, &block_event::line);
  return blocks;
}

std::uint64_t block_reader::skipped_rows() const noexcept {
  return log_.skipped_rows() + empty_rows_.count() + unknown_frees_.count();
}

std::vector<std::string> block_reader::warnings() const {
  std::vector<std::string> result = log_.warnings();
  empty_rows_.warn(result, "skipped a row for zero bytes or a null pointer");
  unknown_frees_.warn(result,
                      "skipped a free of no live block: it is older than the log, or freed twice");
  other_sizes_.warn(result, "a free has another size than its allocate, whose size is used");
  return result;
}

}  // namespace millpond::trace
