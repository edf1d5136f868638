#include "driver/managed_memory.hpp"

#include "driver/device.hpp"
#include "driver/stream.hpp"

namespace millpond::driver {

std::uintptr_t allocate_managed(std::size_t bytes) {
  CUdeviceptr address = 0;
  check_memory(api.mem_alloc_managed(&address, bytes, CU_MEM_ATTACH_GLOBAL), "cuMemAllocManaged");
  return address;
}

bool is_managed(const void* pointer) {
  CUpointer_attribute attribute = CU_POINTER_ATTRIBUTE_IS_MANAGED;
  unsigned managed = 0;
  void* answer = &managed;
  check(api.pointer_get_attributes(1, &attribute, &answer, reinterpret_cast<CUdeviceptr>(pointer)),
        "cuPointerGetAttributes");
  return managed != 0;
}

void prefetch(const void* pointer, std::size_t bytes, device_id device, CUstream stream) {
  if (bytes == 0 || !is_managed(pointer) ||
      !has(device, CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS)) {
    return;
  }
  if (!accepts_work(stream) || is_capturing(stream)) return;
  check(api.mem_prefetch_async(reinterpret_cast<CUdeviceptr>(pointer), bytes, device_handle(device),
                               stream),
        "cuMemPrefetchAsync");
}

}  // namespace millpond::driver
