#include "driver/memory_pool.hpp"

#include <list>
#include <mutex>

#include "driver/scopes.hpp"
#include "support/faults.hpp"

namespace millpond::driver {
namespace {

struct retired_pool {
  CUmemoryPool pool;
  CUcontext context;
};

struct retired_list {
  std::mutex mutex;
  std::list<retired_pool> all;
};

// Never destroyed, since a global's destructor may end a pool.
retired_list& the_retired() {
  static auto* const retired = new retired_list;
  return *retired;
}

void set_release_threshold(CUmemoryPool pool, cuuint64_t bytes) {
  check(api.mem_pool_set_attribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &bytes),
        "cuMemPoolSetAttribute");
}

// Destroying a pool that has frees pending is allowed, but makes driver 580 crash in a later call.
// Such a pool is left to give its memory back at the next synchronisation.
bool destroy_if_empty(const retired_pool& each) noexcept try {
  const call_scope scope{each.context};
  set_release_threshold(each.pool, 0);
  trim(each.pool, 0);
  cuuint64_t held = 0;
  check(api.mem_pool_get_attribute(each.pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, &held),
        "cuMemPoolGetAttribute");
  if (held == 0) check(api.mem_pool_destroy(each.pool), "cuMemPoolDestroy");
  return held == 0;
} catch (...) {
  report_current_exception();
  return true;
}

void retire(std::list<retired_pool>& one) noexcept {
  if (closed()) return;
  const deferred_faults faults;
  const std::lock_guard lock{the_retired().mutex};
  the_retired().all.splice(the_retired().all.end(), one);
  the_retired().all.remove_if(destroy_if_empty);
}

}  // namespace

shared_memory_pool make_memory_pool(device_id device, std::size_t release_threshold) {
  CUcontext context = primary_context(device);
  const call_scope scope{context};
  CUmemPoolProps properties{};
  properties.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  properties.location.id = device.value();
  CUmemoryPool handle = nullptr;
  check(api.mem_pool_create(&handle, &properties), "cuMemPoolCreate");
  shared_memory_pool pool{handle, [one = std::list{retired_pool{handle, context}}](
                                      CUmemoryPool /*gone*/) mutable { retire(one); }};
  set_release_threshold(handle, release_threshold);
  return pool;
}

CUmemoryPool current_memory_pool(device_id device) {
  CUmemoryPool current = nullptr;
  check(api.device_get_mem_pool(&current, device_handle(device)), "cuDeviceGetMemPool");
  return current;
}

CUmemoryPool default_memory_pool(device_id device) {
  const call_scope scope{primary_context(device)};
  CUmemoryPool pool = nullptr;
  check(api.device_get_default_mem_pool(&pool, device_handle(device)), "cuDeviceGetDefaultMemPool");
  return pool;
}

std::uintptr_t allocate_async(CUmemoryPool pool, std::size_t bytes, CUstream stream) {
  CUdeviceptr address = 0;
  check_memory(api.mem_alloc_from_pool_async(&address, bytes, pool, stream),
               "cuMemAllocFromPoolAsync");
  return address;
}

void deallocate_async(std::uintptr_t address, CUstream stream) {
  check(api.mem_free_async(address, stream), "cuMemFreeAsync");
}

void trim(CUmemoryPool pool, std::size_t keep) {
  check(api.mem_pool_trim_to(pool, keep), "cuMemPoolTrimTo");
}

}  // namespace millpond::driver
