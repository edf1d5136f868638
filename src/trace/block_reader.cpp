#include "trace/block_reader.hpp"

#include <algorithm>

#include "trace/cells.hpp"
#include "trace/limits.hpp"
#include "trace/trace_error.hpp"

namespace millpond::trace {

std::optional<block_event> block_reader::next() {
  while (const auto row = log_.next()) {
    if (row->action == log_action::allocate_failure) return block_event{*row};
    const auto event = row->action == log_action::allocate ? on_allocate(*row) : on_free(*row);
    if (event) return event;
  }
  return std::nullopt;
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
  const auto [place, is_new] = live_.try_emplace(row.pointer, event);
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
  const auto block = live_.find(row.pointer);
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
  for (const auto& [pointer, block] : live_) blocks.push_back(block);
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
