#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <vector>

#include "trace/pytorch/history.hpp"
#include "trace/text_input.hpp"

namespace millpond::trace {

/// An operator, an annotation or a Python call on the host.
struct profile_range {
  time_span span;
  std::uint32_t name = 0;
  std::uint16_t thread = 0;
  bool is_python = false;
  bool is_annotation = false;
  /// `forward` or `backward` where autograd numbered it.
  trace::phase phase = trace::phase::unknown;
};

/// Until its scope is known, the entry's stream is its thread. Its address may be 0.
struct memory_event {
  history_entry entry;
  /// PyTorch's own count of the live bytes after it.
  std::uint64_t total = history_entry::unknown;
};

/// The events of a profile that matter here, in the order of the file.
struct profile_events {
  std::deque<profile_range> ranges;
  std::map<int, std::deque<memory_event>> memory;
  name_table names;
  /// The process of each thread, as a number of our own.
  std::vector<std::uint32_t> processes;
  std::int64_t base_time = 0;
  /// How many other events are left out as invalid JSON, and the first one's place in the list.
  std::uint32_t garbled = 0;
  std::uint32_t first_garbled = 0;
};

/// Reads the JSON as it comes, and keeps none of the rest. Throws `trace_error`.
[[nodiscard]] profile_events read_profile_events(text_input& input,
                                                 const progress_callback& progress);

}  // namespace millpond::trace
