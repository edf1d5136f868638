#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "driver/driver.hpp"

// Memory that crosses to another device or process. Each needs a current context.
namespace millpond::driver {

inline void copy_peer_async(void* target, CUcontext target_context, const void* source,
                            CUcontext source_context, std::size_t bytes, CUstream stream) {
  check(api.memcpy_peer_async(reinterpret_cast<CUdeviceptr>(target), target_context,
                              reinterpret_cast<CUdeviceptr>(source), source_context, bytes, stream),
        "cuMemcpyPeerAsync");
}

inline std::uintptr_t start_of_allocation(std::uintptr_t address) {
  CUdeviceptr start = 0;
  check(api.pointer_get_attribute(&start, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, address),
        "cuPointerGetAttribute");
  return start;
}

using ipc_handle = std::array<char, CU_IPC_HANDLE_SIZE>;

/// Empty unless `start` came from `cuMemAlloc`.
inline std::optional<ipc_handle> ipc_handle_of(std::uintptr_t start) {
  CUipcMemHandle handle{};
  const CUresult result = api.ipc_get_mem_handle(&handle, start);
  if (result == CUDA_ERROR_INVALID_VALUE) return std::nullopt;
  check(result, "cuIpcGetMemHandle");
  return std::bit_cast<ipc_handle>(handle);
}

}  // namespace millpond::driver
