#include <stdexcept>

#include <millpond/detail/framework.hpp>
#include <millpond/device_pool.hpp>

#include "driver/device.hpp"
#include "driver/memory.hpp"
#include "resource/idle_release.hpp"
#include "resource/subpool_set.hpp"

namespace millpond {
namespace {

configuration resolve(device_id device, const pool_options& given) {
  const bool can_map = driver::has_virtual_memory(device);
  configuration settings = configuration_of_environment(device);
  pool_options& options = settings.pool;
  if (given.limit) options.limit = given.limit;
  if (given.headroom) options.headroom = given.headroom;
  if (given.overflow) options.overflow = given.overflow;
  if (given.release_after) options.release_after = given.release_after;
  if (const auto delay = options.release_after;
      delay && (delay->count() < 0 || *delay > longest_release_delay)) {
    throw std::invalid_argument{"release_after must be from 0 to a year"};
  }
  if (given.backend != pool_backend::automatic) options.backend = given.backend;
  if (settings.check.annotates()) options.backend = pool_backend::chunks;
  if (settings.check.chosen != checking::mode::off && !settings.sites) {
    settings.sites = call_sites::cpp;
  }
  if (options.backend == pool_backend::automatic && !can_map)
    options.backend = pool_backend::chunks;
  if (options.backend == pool_backend::virtual_memory && !can_map) {
    throw std::invalid_argument{"device " + std::to_string(device.value()) +
                                " lacks the backend virtual_memory; use chunks or automatic"};
  }
  if (options.overflow.value_or(0) != 0) {
    if (options.backend == pool_backend::chunks) {
      throw std::invalid_argument{
          "overflow needs the backend virtual_memory, but the pool of device " +
          std::to_string(device.value()) + " would have chunks"};
    }
    std::ignore = driver::page_kind::on_host(device);
  }
  return settings;
}

}  // namespace

struct device_pool::state : subpool_set {
  using subpool_set::subpool_set;

  [[gnu::noinline]] void* allocate_watched(detail::route way, std::size_t bytes,
                                           std::size_t alignment) {
    return process_meter::allocated(allocate(way, bytes, alignment), bytes);
  }

  [[gnu::noinline]] void deallocate_watched(stream_ref stream, void* pointer, std::size_t bytes,
                                            std::size_t alignment) noexcept {
    process_meter::freed(pointer, bytes);
    deallocate(stream, pointer, bytes, alignment);
  }
};

device_pool::device_pool(device_id device, const pool_options& options)
    : state_{std::make_shared<state>(device, resolve(device, options))} {
  enlist(state_);
  const auto delay = state_->settings().pool.release_after;
  if (delay && delay->count() != 0) release_when_idle(state_, *delay);
}

device_id device_pool::device() const noexcept { return *state_->core().device(); }

pool_options device_pool::options() const noexcept {
  pool_options options = state_->settings().pool;
  options.limit = state_->core().limit();
  options.backend =
      state_->core().moves_pages() ? pool_backend::virtual_memory : pool_backend::chunks;
  return options;
}

void device_pool::set_limit(std::optional<std::size_t> limit) {
  driver::require_open();
  state_->set_limit(limit);
}

detail::page_counters detail::pool_access::pages(const device_pool& pool) {
  return pool.state_->core().pages();
}

std::size_t detail::pool_access::held_lately(const device_pool& pool) noexcept {
  return pool.state_->core().held_lately();
}

std::size_t detail::pool_access::largest_request(const device_pool& pool) {
  return pool.state_->core().largest_request();
}

void detail::pool_access::trim_at_once(const device_pool& pool, std::size_t keep) {
  pool.state_->core().trim({.keep = keep}, pool::effort::at_once);
}

std::string detail::pool_access::validate(const device_pool& pool) {
  for (subpool* each : pool.state_->members()) {
    if (std::string fault = each->core->validate(); !fault.empty()) return fault;
  }
  return {};
}

void detail::pool_access::bind(const device_pool& pool, stream_ref stream) {
  pool.state_->bind(stream.get());
}

bool detail::pool_access::is_checked(const device_pool& pool) noexcept {
  return pool.state_->settings().check.chosen != checking::mode::off;
}

pool_usage device_pool::usage() const { return state_->usage(); }

void device_pool::reset_peak() { state_->core().reset_peak(); }

void device_pool::reserve(std::size_t bytes) { state_->reserve(bytes); }

std::size_t device_pool::trim(std::size_t keep) { return state_->trim(keep); }

void device_pool::use_on(const void* pointer, stream_ref stream) {
  state_->use_on(pointer, stream);
}

declaration device_pool::declare_stream(stream_ref stream) {
  return declaration{state_->core().declare(stream.get())};
}

declaration device_pool::announce_capture() {
  return declaration{state_->core().announce_capture()};
}

std::string device_pool::export_block(const void* pointer) { return state_->export_block(pointer); }

void device_pool::enable_peer_access(device_id peer) { state_->enable_peer_access(peer); }

[[gnu::hot]] void* device_pool::do_allocate(stream_ref stream, std::size_t bytes,
                                            std::size_t alignment) {
  if (process_meter::is_watched()) [[unlikely]] {
    return state_->allocate_watched(detail::route{stream}, bytes, alignment);
  }
  return state_->core().allocate(stream.get(), bytes, alignment);
}

[[gnu::hot]] void device_pool::do_deallocate(stream_ref stream, void* pointer, std::size_t bytes,
                                             std::size_t alignment) noexcept {
  if (process_meter::is_watched()) [[unlikely]] {
    return state_->deallocate_watched(stream, pointer, bytes, alignment);
  }
  state_->core().deallocate(stream.get(), pointer);
}

void* device_pool::do_allocate_sync(std::size_t bytes, std::size_t alignment) {
  return state_->allocate_watched(detail::route{}, bytes, alignment);
}

}  // namespace millpond
