// Entry points for the driver's own pools. Each block is a page of its own, and the checker takes
// its allocation and its free for writes.

#include <algorithm>

#include "dispatch.hpp"

namespace millpond::simulator {
namespace {

constexpr std::size_t pooled_alignment = 512;

const std::shared_ptr<memory_pool>& find_pool(call& sim, CUmemoryPool handle) {
  return sim->find(sim->memory_pools, handle, "memory pool", CUDA_ERROR_INVALID_VALUE);
}

device& device_with_pools(call& sim, int ordinal) {
  device& owner = sim->device_at(ordinal);
  require(owner.spec.memory_pools, CUDA_ERROR_NOT_SUPPORTED);
  return owner;
}

CUmemoryPool make_pool(machine& sim, device& owner) {
  auto* const handle = sim.new_handle<CUmemoryPool>();
  sim.memory_pools.emplace(handle, std::make_shared<memory_pool>(memory_pool{&owner}));
  return handle;
}

/// Grows or shrinks the pool to its live bytes, and keeps up to `keep` of what it holds.
void resize_pool(memory_pool& pool, std::size_t keep) {
  const std::size_t live = (pool.live_bytes + granularity - 1) / granularity * granularity;
  const std::size_t held = std::max(live, std::min(pool.held_bytes, keep));
  memory_figures& memory = pool.owner->memory;
  memory.held_bytes += held - std::exchange(pool.held_bytes, held);
  memory.peak_held_bytes = std::max(memory.peak_held_bytes, memory.held_bytes);
  pool.peak_live_bytes = std::max(pool.peak_live_bytes, pool.live_bytes);
  pool.peak_held_bytes = std::max(pool.peak_held_bytes, held);
}

void release_pooled(machine& sim, std::uintptr_t address) {
  const auto mapped = sim.mappings.find(address);
  memory_pool& pool = *mapped->second.pool;
  pool.live_bytes -= mapped->second.backing->bytes;
  resize_pool(pool, pool.release_threshold);
  sim.addresses.give_back(address, mapped->second.backing->bytes);
  sim.mappings.erase(mapped);
}

CUresult mem_pool_create(call& sim, CUmemoryPool* handle, const CUmemPoolProps* properties) {
  require(properties->allocType == CU_MEM_ALLOCATION_TYPE_PINNED &&
          properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE);
  device& owner = device_with_pools(sim, properties->location.id);
  sim.forbid_unsafe_call();
  *handle = make_pool(*sim, owner);
  return CUDA_SUCCESS;
}

CUresult mem_pool_destroy(call& sim, CUmemoryPool handle) {
  memory_pool& pool = *find_pool(sim, handle);
  require(handle != pool.owner->default_pool);
  sim.forbid_unsafe_call();
  pool.release_threshold = 0;
  resize_pool(pool, 0);
  sim->memory_pools.erase(handle);
  return CUDA_SUCCESS;
}

CUresult device_get_default_mem_pool(call& sim, CUmemoryPool* handle, CUdevice ordinal) {
  device& owner = device_with_pools(sim, ordinal);
  if (owner.default_pool == nullptr) owner.default_pool = make_pool(*sim, owner);
  *handle = owner.default_pool;
  return CUDA_SUCCESS;
}

CUresult mem_pool_set_attribute(call& sim, CUmemoryPool handle, CUmemPool_attribute attribute,
                                void* value) {
  memory_pool& pool = *find_pool(sim, handle);
  const auto wanted = [value] { return *static_cast<const cuuint64_t*>(value); };
  switch (attribute) {
    case CU_MEMPOOL_ATTR_RELEASE_THRESHOLD: pool.release_threshold = wanted(); break;
    case CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH:
      require(wanted() == 0);
      pool.peak_held_bytes = pool.held_bytes;
      break;
    case CU_MEMPOOL_ATTR_USED_MEM_HIGH:
      require(wanted() == 0);
      pool.peak_live_bytes = pool.live_bytes;
      break;
    default: return CUDA_ERROR_NOT_SUPPORTED;
  }
  return CUDA_SUCCESS;
}

CUresult mem_pool_get_attribute(call& sim, CUmemoryPool handle, CUmemPool_attribute attribute,
                                void* value) {
  const memory_pool& pool = *find_pool(sim, handle);
  cuuint64_t& result = *static_cast<cuuint64_t*>(value);
  switch (attribute) {
    case CU_MEMPOOL_ATTR_RELEASE_THRESHOLD: result = pool.release_threshold; break;
    case CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT: result = pool.held_bytes; break;
    case CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH: result = pool.peak_held_bytes; break;
    case CU_MEMPOOL_ATTR_USED_MEM_CURRENT: result = pool.live_bytes; break;
    case CU_MEMPOOL_ATTR_USED_MEM_HIGH: result = pool.peak_live_bytes; break;
    default: return CUDA_ERROR_NOT_SUPPORTED;
  }
  return CUDA_SUCCESS;
}

CUresult mem_pool_trim_to(call& sim, CUmemoryPool handle, std::size_t keep) {
  memory_pool& pool = *find_pool(sim, handle);
  sim.forbid_unsafe_call();
  resize_pool(pool, keep);
  return CUDA_SUCCESS;
}

CUresult mem_alloc_from_pool_async(call& sim, CUdeviceptr* address, std::size_t bytes,
                                   CUmemoryPool pool_handle, CUstream handle) {
  const std::shared_ptr<memory_pool> pool = find_pool(sim, pool_handle);
  stream& queue = sim.find_stream(handle);
  *address = 0;
  if (bytes == 0) return CUDA_SUCCESS;
  if (queue.capturing.owner == nullptr) sim.forbid_unsafe_call();
  const std::size_t room =
      pool->owner->free_bytes() / granularity * granularity + (pool->held_bytes - pool->live_bytes);
  require(bytes <= room, CUDA_ERROR_OUT_OF_MEMORY);
  bytes = (bytes + pooled_alignment - 1) / pooled_alignment * pooled_alignment;
  const auto start = sim->addresses.take(bytes, pooled_alignment);
  if (!start) return CUDA_ERROR_OUT_OF_MEMORY;

  mapping& mapped = sim->mappings[*start];
  mapped.backing = sim->make_page(pool->owner, bytes, nullptr);
  mapped.made_by = queue.capturing.owner != nullptr ? origin::graph : origin::pool;
  mapped.pool = pool;
  mapped.readers[static_cast<std::size_t>(pool->owner->ordinal)] = true;
  mapped.writers = mapped.readers;
  pool->live_bytes += bytes;
  resize_pool(*pool, pool->held_bytes);
  try {
    sim->submit(queue, {{*start, bytes, access_kind::write}, {}, {}, true});
  } catch (const failure&) {
    release_pooled(*sim, *start);
    throw;
  }
  *address = *start;
  return CUDA_SUCCESS;
}

CUresult mem_alloc_async(call& sim, CUdeviceptr* address, std::size_t bytes, CUstream handle) {
  CUmemoryPool pool = nullptr;
  device_get_default_mem_pool(sim, &pool, sim.find_stream(handle).home->owner->ordinal);
  return mem_alloc_from_pool_async(sim, address, bytes, pool, handle);
}

// No other pool can be made the current one.
CUresult device_get_mem_pool(call& sim, CUmemoryPool* handle, CUdevice ordinal) {
  return device_get_default_mem_pool(sim, handle, ordinal);
}

CUresult mem_free_async(call& sim, CUdeviceptr address, CUstream handle) {
  stream& queue = sim.find_stream(handle);
  if (address == 0) return CUDA_SUCCESS;
  mapping& mapped = sim->find(sim->mappings, address, "allocation", CUDA_ERROR_INVALID_VALUE);
  require(mapped.pool != nullptr && mapped.made_by != origin::freed_in_graph);
  const std::shared_ptr<capture> active = queue.capturing.owner;
  if (active == nullptr) {
    sim.forbid_unsafe_call();
  } else if (mapped.made_by != origin::graph) {
    active->invalidated = true;
    return CUDA_ERROR_INVALID_VALUE;
  }
  sim->submit(queue, {{address, mapped.backing->bytes, access_kind::write}, {}, {}, true});
  if (active == nullptr) {
    // Copies that are still queued need the page.
    sim->queue_work(queue, [page = mapped.backing] {});
    release_pooled(*sim, address);
  } else {
    mapped.made_by = origin::freed_in_graph;
    sim->graphs.at(active->graph_handle)
        .memory.emplace_back(
            nullptr, [&state = *sim, address](void* /*none*/) { release_pooled(state, address); });
  }
  return CUDA_SUCCESS;
}

}  // namespace

void add_pool_calls(entry_table& table) {
  add<mem_pool_create>(table, "cuMemPoolCreate");
  add<mem_pool_destroy>(table, "cuMemPoolDestroy");
  add<device_get_default_mem_pool>(table, "cuDeviceGetDefaultMemPool");
  add<mem_pool_set_attribute>(table, "cuMemPoolSetAttribute");
  add<mem_pool_get_attribute>(table, "cuMemPoolGetAttribute");
  add<mem_pool_trim_to>(table, "cuMemPoolTrimTo");
  add<mem_alloc_from_pool_async>(table, "cuMemAllocFromPoolAsync");
  add<device_get_mem_pool>(table, "cuDeviceGetMemPool");
  add<mem_alloc_async>(table, "cuMemAllocAsync");
  add<mem_free_async>(table, "cuMemFreeAsync");
}

}  // namespace millpond::simulator
