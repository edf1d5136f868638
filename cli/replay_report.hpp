#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include <millpond/device.hpp>

#include "player.hpp"
#include "trace/script.hpp"

namespace millpond::cli {

struct simulation_figures {
  std::uint64_t lag = 0;
  std::uint64_t order_violations = 0;
};

struct replay_report {
  std::string trace_name;
  trace::script script;
  device_info device;
  playback played;
  /// Empty on a GPU.
  std::optional<simulation_figures> simulation;
};

/// Both write to standard output.
void print_text(const replay_report& report);
void print_json(const replay_report& report);

}  // namespace millpond::cli
