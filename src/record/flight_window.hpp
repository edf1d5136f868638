#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <unordered_map>

#include "record/event.hpp"
#include "record/row_writer.hpp"

namespace millpond::tracing {

inline constexpr std::size_t max_flight_events = 100'000'000;

/// What a flight recorder keeps: the last events, and the blocks that were live before them.
class flight_window {
 public:
  explicit flight_window(std::size_t events) : capacity_{events} {}

  /// Each event's time is later than that of the one before.
  void add(const event& row);

  /// Makes the file end with the window.
  void write_to(row_writer& rows);

 private:
  std::size_t capacity_;
  std::deque<event> recent_;
  std::unordered_map<std::uintptr_t, event> older_blocks_;
  /// The events since the file was last written, and since it was last begun anew.
  std::size_t unwritten_ = 0;
  std::size_t since_rewrite_ = 0;
};

}  // namespace millpond::tracing
