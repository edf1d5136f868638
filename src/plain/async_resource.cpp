#include <millpond/async_resource.hpp>

#include <stdexcept>
#include <string>
#include <utility>

#include "adaptors/process_meter.hpp"
#include "driver/device.hpp"
#include "driver/memory_pool.hpp"
#include "driver/scopes.hpp"
#include "driver/stream.hpp"
#include "plain/allocation.hpp"
#include "support/faults.hpp"

namespace millpond {
namespace {

// One for the process, since resources that borrow the same pool are equal. Never destroyed, as
// static objects may free blocks.
plain::allocation_table& pooled_blocks() {
  static auto* const table = new plain::allocation_table;
  return *table;
}

device_id with_pools(device_id device) {
  if (!driver::has(device, CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)) {
    throw std::invalid_argument{"the driver has no memory pools on device " +
                                std::to_string(device.value()) + "; use device_pool"};
  }
  return device;
}

CUcontext context_for(CUstream stream, device_id device) {
  driver::require_open();
  return driver::is_default_stream(stream) ? driver::primary_context(device)
                                           : driver::context_of(stream);
}

void require_accepts_work(CUstream stream) {
  if (!driver::accepts_work(stream)) {
    throw cuda_error{CUDA_ERROR_STREAM_CAPTURE_IMPLICIT,
                     "the driver's pool can't use the legacy stream while a blocking stream "
                     "captures a graph"};
  }
}

}  // namespace

async_resource::async_resource(device_id device, const async_resource_options& options)
    : async_resource{driver::make_memory_pool(with_pools(device),
                                              options.release_threshold.value_or(unlimited)),
                     device} {}

async_resource::async_resource(driver::shared_memory_pool pool, device_id device)
    : pool_{std::move(pool)}, device_{device}, device_bytes_{driver::total_bytes(device)} {}

async_resource async_resource::borrow(device_id device) {
  return borrow(device, driver::default_memory_pool(with_pools(device)));
}

async_resource async_resource::borrow(device_id device, memory_pool_handle pool) {
  if (pool == nullptr) throw std::invalid_argument{"the memory pool to borrow is null"};
  return {driver::shared_memory_pool{std::shared_ptr<void>{}, pool}, with_pools(device)};
}

void async_resource::trim(std::size_t keep) {
  const driver::call_scope scope{driver::primary_context(device_)};
  driver::trim(pool_.get(), keep);
}

void* async_resource::do_allocate(stream_ref stream, std::size_t bytes, std::size_t alignment) {
  if (bytes == 0) return nullptr;
  CUstream handle = stream.get();
  try {
    const driver::call_scope scope{context_for(handle, device_)};
    require_accepts_work(handle);
    // The driver may take a graph's request unseen, and fail at each launch.
    if (bytes > device_bytes_) {
      throw driver::refusal{"the device has less memory than that"};
    }
    void* const block = pooled_blocks().allocate(
        bytes, alignment, {.owner = pool_.get(), .in_graph = driver::is_capturing(handle)},
        [&](std::size_t padded) { return driver::allocate_async(pool_.get(), padded, handle); },
        [&](const plain::allocation& made) { driver::deallocate_async(made.address, handle); });
    return process_meter::allocated(block, bytes);
  } catch (const driver::refusal& refused) {
    plain::throw_out_of_memory(out_of_memory_reason::device_full, bytes, device_, refused.what());
  }
}

void async_resource::do_deallocate(stream_ref stream, void* pointer, std::size_t bytes,
                                   std::size_t /*alignment*/) noexcept {
  if (driver::closed()) return;
  try {
    const auto made = pooled_blocks().take(pointer, pool_.get());
    if (!made) return;
    try {
      const driver::call_scope scope{context_for(stream.get(), device_)};
      require_accepts_work(stream.get());
      if (!made->in_graph && driver::is_capturing(stream.get())) {
        throw cuda_error{CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                         "a graph can't free a block that the driver's pool gave outside a "
                         "capture, so the block is kept"};
      }
      process_meter::freed(pointer, bytes);
      driver::deallocate_async(made->address, stream.get());
    } catch (...) {
      pooled_blocks().insert(pointer, *made);
      throw;
    }
  } catch (...) {
    report_current_exception(pointer);
  }
}

void* async_resource::do_allocate_sync(std::size_t bytes, std::size_t alignment) {
  if (bytes == 0) return nullptr;
  const driver::context_scope scope{driver::primary_context(device_)};
  return plain::wait_for_legacy_stream(
      do_allocate(stream_ref::legacy(), bytes, alignment),
      [&](void* block) { do_deallocate(stream_ref::legacy(), block, bytes, alignment); });
}

}  // namespace millpond
