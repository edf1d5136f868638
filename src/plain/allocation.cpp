#include "plain/allocation.hpp"

#include <utility>

#include "driver/device.hpp"
#include "support/faults.hpp"

namespace millpond::plain {

void allocation_table::insert(const void* block, const allocation& made) {
  const std::lock_guard lock{mutex_};
  live_.insert_or_assign(block, made);
}

std::optional<allocation> allocation_table::take(const void* block, const void* owner) noexcept {
  if (block == nullptr || driver::closed()) return std::nullopt;
  {
    const std::lock_guard lock{mutex_};
    const auto found = live_.find(block);
    if (found != live_.end() && found->second.owner == owner) {
      const allocation made = found->second;
      live_.erase(found);
      return made;
    }
  }
  report_fault(error_kind::invalid_free, block, "the pointer is not a live block of this resource");
  return std::nullopt;
}

void throw_out_of_memory(out_of_memory_reason reason, std::size_t bytes,
                         std::optional<device_id> device, std::string words) {
  out_of_memory_figures figures;
  figures.requested_bytes = bytes;
  figures.device = device;
  if (device) figures.device_free_bytes = driver::free_bytes(*device);
  figures.upstream_message = std::move(words);
  throw out_of_memory{reason, std::move(figures)};
}

}  // namespace millpond::plain
