// The calls that take and free device memory.

#include <unistd.h>

#include <algorithm>
#include <climits>
#include <cstdio>
#include <cstdlib>

#include <millpond/detail/framework.hpp>
#include <millpond/region.hpp>

#include "driver/device.hpp"
#include "driver/host_memory.hpp"
#include "driver/memory_pool.hpp"
#include "driver/scopes.hpp"
#include "driver/stream.hpp"
#include "intercept/handlers.hpp"
#include "intercept/ledger.hpp"
#include "order/capture_gate.hpp"
#include "support/bytes.hpp"

namespace millpond::intercept {
namespace {

// Asking the driver what is free costs more than a small managed block does.
constexpr std::size_t managed_bytes_per_look = 32 * mib;

// Nearly any call may take a little of the device, and not all can be retried.
constexpr std::size_t driver_margin = 128 * mib;

constinit std::atomic<std::size_t> served_requests{0};
constinit std::atomic<std::size_t> passed_requests{0};

// In a capture the driver has rules of its own: it refuses, or makes the block a node of the graph.
served_device* server_outside_captures(CUcontext context) {
  served_device* const home = server_of(context);
  return home != nullptr && !is_capture_announced(home->device) ? home : nullptr;
}

/// With no stream, the block is ready for any.
CUdeviceptr take_block(served_device& home, std::size_t bytes, std::optional<CUstream> ordered) {
  // A library's own state must not sleep with the tensors that were being made at the time.
  std::optional<region_scope> outside;
  if (detail::current_region() != nullptr) outside.emplace(nullptr);
  const stream_ref queue = ordered ? stream_ref{*ordered} : stream_ref{*home.quiet};
  const std::size_t held = detail::pool_access::held_lately(home.pool);
  void* const pointer = home.pool.allocate(queue, bytes, alignment_for(bytes));
  if (const std::size_t grown = surplus(detail::pool_access::held_lately(home.pool), held)) {
    home.grown_bytes += grown;
    home.may_lack_margin = true;
  }
  const served_block taken{.home = &home,
                           .address = reinterpret_cast<CUdeviceptr>(pointer),
                           .bytes = bytes,
                           .is_stream_ordered = ordered.has_value()};
  count_as_live(taken);
  try {
    // The pool may have had the stream wait for another's free.
    if (!ordered) driver::await_stream(queue.get());
    enter(taken);
  } catch (...) {
    give_back(taken, queue);
    throw;
  }
  ++served_requests;
  return taken.address;
}

verdict take_ready_block(CUdeviceptr* block, std::size_t bytes) noexcept {
  if (block == nullptr || bytes == 0) return std::nullopt;
  return attempt([&]() -> verdict {
    driver::load();
    served_device* const home = server_outside_captures(driver::current_context());
    if (home == nullptr) return std::nullopt;
    *block = take_block(*home, bytes, std::nullopt);
    return CUDA_SUCCESS;
  });
}

template <class... Arguments>
CUresult pass_on(real_call<Arguments...> real, Arguments... arguments) {
  CUresult result = real(arguments...);
  if (result == CUDA_ERROR_OUT_OF_MEMORY) result = retry_with_room(real, arguments...);
  if (result == CUDA_SUCCESS) ++passed_requests;
  return result;
}

CUcontext context_behind(CUstream stream) {
  return driver::is_default_stream(stream) ? driver::current_context() : driver::context_of(stream);
}

/// Only a request to the default pool of the stream's device is served.
template <class PoolOf>
verdict take_ordered_block(CUdeviceptr* block, std::size_t bytes, CUstream stream,
                           PoolOf asked_of) noexcept {
  if (block == nullptr || bytes == 0) return std::nullopt;
  return attempt([&]() -> verdict {
    driver::load();
    served_device* const home = server_outside_captures(context_behind(stream));
    if (home == nullptr) return std::nullopt;
    if (home->driver_pool == nullptr) home->driver_pool = driver::default_memory_pool(home->device);
    if (asked_of(home->device) != home->driver_pool) return std::nullopt;
    *block = take_block(*home, bytes, stream);
    return CUDA_SUCCESS;
  });
}

// A synchronisation is the quicker, but would ruin a capture that a free leaves whole.
void wait_as_a_free_does(CUcontext context, device_id device) {
  if (const std::unique_lock gate = pass_capture_gate(device)) {
    driver::synchronize(context);
  } else {
    driver::await_as_a_free(context);
  }
}

void wait_for_all_users(const served_device& home) {
  wait_as_a_free_does(home.context, home.device);
  CUcontext current = driver::current_context();
  if (current != nullptr && current != home.context && device_of(current) == home.device) {
    wait_as_a_free_does(current, home.device);
  }
  for (CUcontext reader : readers_of(home.device)) {
    if (driver::exists(reader)) wait_as_a_free_does(reader, device_of(reader));
  }
}

// An integrated device's free figure leaves out the page cache, which the driver can have.
void leave_margin(served_device& home) {
  if (!home.may_lack_margin.exchange(false) || home.is_integrated) return;
  const std::size_t lacking = surplus(driver_margin, driver::free_bytes(home.device));
  std::size_t released = 0;
  if (lacking != 0) {
    detail::unless_capturing(home.device, [&] {
      released = home.pool.trim(surplus(detail::pool_access::held_lately(home.pool), lacking));
    });
  }
  if (released < lacking) home.may_lack_margin = true;
}

/// A block stays live if `free_it` throws, as it does when the driver refuses a free.
template <class Free>
verdict free_block(CUdeviceptr address, Free free_it) noexcept {
  return attempt([&]() -> verdict {
    const std::optional<served_block> block = withdraw(address);
    if (!block) return std::nullopt;
    try {
      if (free_it(*block)) return CUDA_SUCCESS;
    } catch (const cuda_error& error) {
      enter(*block);
      return static_cast<CUresult>(error.code());
    }
    enter(*block);
    return std::nullopt;
  });
}

// Once the exit has begun the pool takes nothing back. The driver must still not be given its
// blocks.
verdict free_at_exit(CUdeviceptr address, bool waits) {
  const std::optional<served_block> block = driver::is_exiting() ? withdraw(address) : std::nullopt;
  if (!block) return std::nullopt;
  try {
    if (waits) driver::await_as_a_free(block->home->context);
    return CUDA_SUCCESS;
  } catch (const cuda_error& error) {
    return static_cast<CUresult>(error.code());
  }
}

}  // namespace

bool make_room() noexcept {
  std::size_t released = 0;
  std::ignore = attempt([&] {
    for (served_device* each : served_devices()) {
      detail::unless_capturing(each->device, [&] { released += each->pool.trim(); });
    }
    return std::nullopt;
  });
  return released != 0;
}

CUresult allocate(real_call<CUdeviceptr*, size_t> real, CUdeviceptr* block, size_t bytes) {
  const verdict ours = take_ready_block(block, bytes);
  return ours ? *ours : pass_on(real, block, bytes);
}

CUresult allocate_pitched(real_call<CUdeviceptr*, size_t*, size_t, size_t, unsigned> real,
                          CUdeviceptr* block, size_t* pitch, size_t width, size_t height,
                          unsigned element) {
  const bool is_plain = pitch != nullptr && width <= INT_MAX - block_alignment &&
                        height <= INT_MAX && (element == 4 || element == 8 || element == 16);
  const std::size_t row = round_up(width, block_alignment);
  const verdict ours = is_plain ? take_ready_block(block, row * height) : std::nullopt;
  if (!ours) return pass_on(real, block, pitch, width, height, element);
  if (ours == CUDA_SUCCESS) *pitch = row;
  return *ours;
}

CUresult allocate_in_order(real_call<CUdeviceptr*, size_t, CUstream> real, CUdeviceptr* block,
                           size_t bytes, CUstream stream) {
  const verdict ours = take_ordered_block(block, bytes, stream, driver::current_memory_pool);
  return ours ? *ours : pass_on(real, block, bytes, stream);
}

CUresult allocate_from_pool(real_call<CUdeviceptr*, size_t, CUmemoryPool, CUstream> real,
                            CUdeviceptr* block, size_t bytes, CUmemoryPool pool, CUstream stream) {
  const verdict ours = take_ordered_block(block, bytes, stream, [pool](device_id) { return pool; });
  return ours ? *ours : pass_on(real, block, bytes, pool, stream);
}

CUresult allocate_page(
    real_call<CUmemGenericAllocationHandle*, size_t, const CUmemAllocationProp*, unsigned long long>
        real,
    CUmemGenericAllocationHandle* page, size_t bytes, const CUmemAllocationProp* kind,
    unsigned long long flags) {
  return pass_on(real, page, bytes, kind, flags);
}

// Managed memory that lacks room isn't refused: it thrashes. And it takes the device's memory only
// when it is touched, so the requests are summed.
CUresult allocate_managed(real_call<CUdeviceptr*, size_t, unsigned> real, CUdeviceptr* block,
                          size_t bytes, unsigned flags) {
  static constinit std::atomic<std::size_t> asked{0};
  const CUresult result = pass_on(real, block, bytes, flags);
  if (result != CUDA_SUCCESS) return result;
  const std::size_t sum = asked += bytes;
  if (sum % managed_bytes_per_look >= bytes) return result;
  std::ignore = attempt([sum] {
    const auto is_short = [sum](auto* each) { return driver::free_bytes(each->device) < sum; };
    if (std::ranges::any_of(served_devices(), is_short) && make_room()) asked = 0;
    return std::nullopt;
  });
  return result;
}

// A stream-ordered block gets the wait too: if it was never used, the work of its memory's last
// owner may not have ended.
CUresult release(real_call<CUdeviceptr> real, CUdeviceptr address) {
  verdict ours = free_block(address, [](const served_block& block) {
    wait_for_all_users(*block.home);
    give_back(block, *block.home->quiet);
    std::ignore = attempt([&] {
      leave_margin(*block.home);
      return std::nullopt;
    });
    return true;
  });
  if (!ours) ours = free_at_exit(address, true);
  return ours ? *ours : real(address);
}

CUresult release_in_order(real_call<CUdeviceptr, CUstream> real, CUdeviceptr address,
                          CUstream stream) {
  verdict ours = free_block(address, [stream](const served_block& block) {
    // A graph may free only its own blocks, and the driver is left to say so.
    if (driver::is_capturing(stream)) return false;
    if (context_behind(stream) == block.home->context) {
      give_back(block, stream);
    } else {
      const millpond::stream at_home{block.home->device};
      driver::follow(at_home.get(), stream);
      give_back(block, at_home);
    }
    return true;
  });
  if (!ours) ours = free_at_exit(address, false);
  return ours ? *ours : real(address, stream);
}

void summarize_at_exit() {
  static const pid_t own = getpid();
  std::ignore = std::atexit([] {
    if (getpid() != own) return;
    std::fprintf(stderr, "millpond: served %zu allocations of process %d, and left %zu to CUDA\n",
                 served_requests.load(), own, passed_requests.load());
  });
}

}  // namespace millpond::intercept
