#include "trace/script.hpp"

#include <algorithm>
#include <fstream>
#include <optional>

#include "trace/block_reader.hpp"
#include "trace/tally.hpp"
#include "trace/text_input.hpp"

namespace millpond::trace {

script read_script(std::istream& input) {
  block_reader reader{input};
  script result;

  // The log's streams are numbered again, since one that only skipped rows name needs no stream.
  std::vector<std::optional<std::uint16_t>> stream_indices;
  const auto append = [&](const block_event& event, operation_kind kind) {
    if (event.stream >= stream_indices.size()) stream_indices.resize(event.stream + std::size_t{1});
    std::optional<std::uint16_t>& stream = stream_indices[event.stream];
    if (!stream) {
      stream = static_cast<std::uint16_t>(result.streams.size());
      result.streams.push_back(reader.log().streams()[event.stream]);
    }
    result.operations.push_back({event.bytes, event.slot, *stream, kind});
    result.lines.push_back(event.line);
  };

  tally failures;
  while (const auto event = reader.next()) {
    switch (event->action) {
      case log_action::allocate:
        append(*event, operation_kind::allocate);
        result.peak_live_bytes = std::max(result.peak_live_bytes, reader.live_bytes());
        break;
      case log_action::free: append(*event, operation_kind::free); break;
      case log_action::allocate_failure: failures.add(event->line); break;
    }
  }
  for (const block_event& block : reader.live_blocks()) {
    append(block, operation_kind::free);
    ++result.leftover_count;
  }

  result.slot_count = reader.slot_count();
  result.pair_count = result.operations.size() / 2;
  result.skipped_rows = reader.skipped_rows() + failures.count();
  result.warnings = reader.warnings();
  failures.warn(result.warnings, "skipped an allocate that failed in the recorded run");
  return result;
}

script load_script(const std::string& path) {
  std::ifstream file;
  return read_script(open_input(path, file));
}

}  // namespace millpond::trace
