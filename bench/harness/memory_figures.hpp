#pragma once

#include <cstddef>

#include <nlohmann/json.hpp>

#include "harness/machine.hpp"
#include "harness/subject.hpp"

namespace millpond::bench {

/// What `allocator` has cost the device since it was made, when `free_before` bytes were free.
///
/// No peer gives memory back unless the device is full, so what it has now is its peak. millpond
/// may, so its peak comes from its own count, and the device's reading stands beside that.
inline nlohmann::json memory_figures(const subject& allocator, std::size_t free_before) {
  const std::size_t taken = device_bytes_taken(free_before);
  nlohmann::json figures{{"peak_held_bytes", taken}, {"device_bytes", taken}};
  if (const auto usage = allocator.usage()) {
    figures["peak_held_bytes"] = usage->peak_held_bytes;
    figures["pages_created"] = usage->pages_created;
    figures["pages_moved"] = usage->pages_moved;
    figures["fences_recorded"] = usage->fences_recorded;
  }
  return figures;
}

}  // namespace millpond::bench
