#include <atomic>
#include <cstdlib>
#include <stdexcept>

#include <millpond/detail/framework.hpp>
#include <millpond/device_pool.hpp>

#include "adaptors/process_meter.hpp"
#include "driver/device.hpp"
#include "pool/chunk_backing.hpp"
#include "pool/mapped_backing.hpp"
#include "pool/neighbours.hpp"

namespace millpond {
namespace {

pool_options from_environment(device_id device) {
  const char* const text = std::getenv("MILLPOND_CONF");
  try {
    return parse_pool_options(text != nullptr ? text : "", device);
  } catch (const std::invalid_argument& error) {
    throw std::invalid_argument{std::string{"MILLPOND_CONF: "} + error.what()};
  }
}

pool_options resolve(device_id device, pool_options options) {
  const bool can_map = driver::has_virtual_memory(device);
  const pool_options configured = from_environment(device);
  if (!options.limit) options.limit = configured.limit;
  if (!options.headroom) options.headroom = configured.headroom;
  if (options.backend == pool_backend::automatic) options.backend = configured.backend;
  if (options.backend == pool_backend::automatic) {
    options.backend = can_map ? pool_backend::virtual_memory : pool_backend::chunks;
  }
  if (options.backend == pool_backend::virtual_memory && !can_map) {
    throw std::invalid_argument{"device " + std::to_string(device.value()) +
                                " lacks the backend virtual_memory; use chunks or automatic"};
  }
  return options;
}

open_pool open(device_id device, const pool_options& options) {
  const footprint_bounds bounds{.limit = options.limit,
                                .headroom = options.headroom.value_or(0),
                                .total_bytes = driver::total_bytes(device)};
  return {{.device = device, .bounds = bounds},
          [&](heap& ranges, footprint& budget) -> std::unique_ptr<backing> {
            if (options.backend == pool_backend::chunks) {
              return std::make_unique<chunk_backing>(ranges, budget, make_device_chunks(device));
            }
            return std::make_unique<mapped_backing>(ranges, budget, device);
          }};
}

}  // namespace

struct device_pool::state {
  state(device_id device, const pool_options& resolved)
      : core{open(device, resolved)},
        options{resolved},
        limit{resolved.limit.value_or(unlimited)} {}

  open_pool core;
  const pool_options options;
  /// The one in effect, for reading without a lock.
  std::atomic<std::size_t> limit;
};

device_pool::device_pool(device_id device, const pool_options& options)
    : state_{std::make_shared<state>(device, resolve(device, options))} {}

device_id device_pool::device() const noexcept { return *state_->core->device(); }

pool_options device_pool::options() const noexcept {
  pool_options options = state_->options;
  const std::size_t limit = state_->limit;
  options.limit = limit != unlimited ? std::optional{limit} : std::nullopt;
  return options;
}

void device_pool::set_limit(std::optional<std::size_t> limit) {
  driver::require_open();
  state_->limit = limit.value_or(unlimited);
  state_->core->set_limit(limit);
}

detail::page_counters detail::pool_access::pages(const device_pool& pool) {
  return pool.state_->core->pages();
}

pool_usage device_pool::usage() const { return state_->core->usage(); }

void device_pool::reset_peak() { state_->core->reset_peak(); }

void device_pool::reserve(std::size_t bytes) { state_->core->reserve(bytes); }

std::size_t device_pool::trim(std::size_t keep) { return state_->core.trim(keep); }

void device_pool::use_on(const void* pointer, stream_ref stream) {
  state_->core->use_on(pointer, stream.get());
}

declaration device_pool::declare_stream(stream_ref stream) {
  return declaration{state_->core->declare(stream.get())};
}

declaration device_pool::announce_capture() {
  return declaration{state_->core->announce_capture()};
}

void device_pool::enable_peer_access(device_id peer) { state_->core->enable_peer_access(peer); }

void* device_pool::do_allocate(stream_ref stream, std::size_t bytes, std::size_t alignment) {
  return process_meter::allocated(state_->core->allocate(stream.get(), bytes, alignment), bytes);
}

void device_pool::do_deallocate(stream_ref stream, void* pointer, std::size_t bytes,
                                std::size_t /*alignment*/) noexcept {
  process_meter::freed(pointer, bytes);
  state_->core->deallocate(stream.get(), pointer);
}

void* device_pool::do_allocate_sync(std::size_t bytes, std::size_t alignment) {
  return process_meter::allocated(state_->core->allocate_idle(CU_STREAM_LEGACY, bytes, alignment),
                                  bytes);
}

}  // namespace millpond
