#pragma once

#include <cstddef>
#include <cstdint>
#include <iosfwd>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "trace/log_reader.hpp"
#include "trace/tally.hpp"

namespace millpond::trace {

/// A row that concerns a block or a failed request. The bytes of a free are those of its allocate.
struct block_event : log_row {
  /// Unique among the live blocks, and below `block_reader::slot_count`. 0 for a failure.
  std::uint32_t slot = 0;
};

/// Pairs a log's frees with its allocates, in memory that grows with the live blocks only. It skips
/// and counts the rows that concern no block: zero bytes, a free of null, a free with no allocate.
class block_reader {
 public:
  /// Throws `trace_error`.
  explicit block_reader(std::istream& input) : log_{input} {}

  /// Empty at the end. Throws `trace_error`.
  std::optional<block_event> next();

  /// For the streams, and the further cells of the last event's row.
  [[nodiscard]] const log_reader& log() const noexcept { return log_; }

  /// The allocates of the blocks that are live now, oldest first.
  [[nodiscard]] std::vector<block_event> live_blocks() const;
  [[nodiscard]] std::uint64_t live_bytes() const noexcept { return live_bytes_; }
  [[nodiscard]] std::size_t slot_count() const noexcept { return slot_count_; }
  [[nodiscard]] std::uint64_t skipped_rows() const noexcept;
  [[nodiscard]] std::vector<std::string> warnings() const;

 private:
  std::optional<block_event> on_allocate(const log_row& row);
  std::optional<block_event> on_free(const log_row& row);
  void check_limits(const log_row& row) const;

  log_reader log_;
  std::unordered_map<std::uint64_t, block_event> live_;
  // Some allocators answer a request for zero bytes with an address that a real block also has.
  std::unordered_map<std::uint64_t, std::uint64_t> empty_blocks_;
  std::vector<std::uint32_t> idle_slots_;
  std::uint32_t slot_count_ = 0;
  std::uint64_t live_bytes_ = 0;

  tally empty_rows_;
  tally unknown_frees_;
  tally other_sizes_;
};

}  // namespace millpond::trace
