// The calls that ask about memory, which must describe a block and not the pages under it.

#include <algorithm>
#include <cstring>

#include <millpond/detail/framework.hpp>

#include "driver/device.hpp"
#include "driver/scopes.hpp"
#include "intercept/handlers.hpp"
#include "intercept/ledger.hpp"
#include "resource/configuration.hpp"
#include "support/bytes.hpp"

namespace millpond::intercept {
namespace {

std::optional<served_block> served_at(CUdeviceptr inside) {
  return !driver::closed() || driver::is_exiting() ? block_around(inside) : std::nullopt;
}

template <class Value>
bool answer_with(void* target, Value value) {
  if (target != nullptr) std::memcpy(target, static_cast<const void*>(&value), sizeof(Value));
  return target != nullptr;
}

/// False for an attribute that the driver knows as well. The widths are those that it writes.
bool describe_block(const served_block& block, CUpointer_attribute attribute, void* value) {
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT:
      return block.home != nullptr &&
             answer_with(value, block.is_stream_ordered ? nullptr : block.home->context);
    case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE:
      return block.is_stream_ordered && answer_with(value, block.home->driver_pool.load());
    case CU_POINTER_ATTRIBUTE_BUFFER_ID: return answer_with(value, block.id);
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: return answer_with(value, block.address);
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE: return answer_with(value, block.bytes);
    case CU_POINTER_ATTRIBUTE_SYNC_MEMOPS:
      return answer_with(value, unsigned{block.syncs_memory_operations});
    case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
      return answer_with(value, unsigned{block.home != nullptr && !block.is_stream_ordered});
    default: return false;
  }
}

}  // namespace

// What the program has freed is free. A framework's cache counts as used, as its own would.
CUresult describe_memory(real_call<size_t*, size_t*> real, size_t* free, size_t* total) {
  const CUresult result = real(free, total);
  if (result != CUDA_SUCCESS) return result;
  const verdict ours = attempt([&] {
    const device_id device = current_device();
    std::optional<std::size_t> limit;
    std::size_t held = 0;
    std::size_t freed = 0;
    const std::vector<served_device*> all = served_devices();
    if (const auto found = std::ranges::find(all, device, &served_device::device);
        found != all.end()) {
      served_device& home = **found;
      const pool_usage usage = home.pool.usage();
      limit = home.pool.options().limit;
      held = usage.held_bytes;
      home.grown_bytes = std::min(home.grown_bytes.load(), held);
      freed = std::min(surplus(home.grown_bytes, home.live_bytes), surplus(held, usage.live_bytes));
    } else {
      limit = configuration_of_environment(device).pool.limit;
    }
    if (free != nullptr) *free = std::min(*free, surplus(limit.value_or(SIZE_MAX), held)) + freed;
    if (total != nullptr) *total = std::min(*total, limit.value_or(SIZE_MAX));
    return CUDA_SUCCESS;
  });
  return ours.value_or(result);
}

CUresult find_range(real_call<CUdeviceptr*, size_t*, CUdeviceptr> real, CUdeviceptr* start,
                    size_t* bytes, CUdeviceptr inside) {
  const std::optional<served_block> block = served_at(inside);
  if (!block) return real(start, bytes, inside);
  answer_with(start, block->address);
  answer_with(bytes, block->bytes);
  return CUDA_SUCCESS;
}

CUresult get_attribute(real_call<void*, CUpointer_attribute, CUdeviceptr> real, void* value,
                       CUpointer_attribute attribute, CUdeviceptr inside) {
  const std::optional<served_block> block = served_at(inside);
  return block && describe_block(*block, attribute, value) ? CUDA_SUCCESS
                                                           : real(value, attribute, inside);
}

CUresult get_attributes(real_call<unsigned, CUpointer_attribute*, void**, CUdeviceptr> real,
                        unsigned count, CUpointer_attribute* attributes, void** values,
                        CUdeviceptr inside) {
  const CUresult result = real(count, attributes, values, inside);
  const std::optional<served_block> block = served_at(inside);
  for (unsigned at = 0; result == CUDA_SUCCESS && block && at < count; ++at) {
    describe_block(*block, attributes[at], values[at]);
  }
  return result;
}

// Mapped pages can't have that attribute, but their whole context can.
CUresult set_attribute(real_call<const void*, CUpointer_attribute, CUdeviceptr> real,
                       const void* value, CUpointer_attribute attribute, CUdeviceptr inside) {
  const verdict ours = attempt([&]() -> verdict {
    const std::optional<served_block> block = block_around(inside);
    if (!block || value == nullptr || attribute != CU_POINTER_ATTRIBUTE_SYNC_MEMOPS) return {};
    const bool is_wanted = *static_cast<const bool*>(value);
    CUcontext context = block->home != nullptr ? block->home->context : driver::current_context();
    if (is_wanted && !driver::sync_memory_operations(context)) return {};
    note_synced_operations(block->address, is_wanted);
    return CUDA_SUCCESS;
  });
  return ours ? *ours : real(value, attribute, inside);
}

// Libraries tell mapped memory by this call, and would then take one page for the whole block.
CUresult retain_page(real_call<CUmemGenericAllocationHandle*, void*> real,
                     CUmemGenericAllocationHandle* page, void* inside) {
  return served_at(reinterpret_cast<CUdeviceptr>(inside)) ? CUDA_ERROR_INVALID_VALUE
                                                          : real(page, inside);
}

}  // namespace millpond::intercept
