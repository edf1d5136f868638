#pragma once

#include <cuda.h>

// The driver calls that the preloaded library takes, and hands to this layer:
// X(exported name, name in a lookup, version of the signature, default stream, handler,
//   parameters, arguments). A handler gets the driver's function before the arguments.
// cuda.h renames some of the exported names with macros, so X must paste or quote them.
// The runtime asks for the first versions of two calls, even in CUDA 13, so both are here.
// clang-format off
#define MILLPOND_HANDLED_CALLS(X)                                                                  \
  X(cuMemAlloc_v2, "cuMemAlloc", 3020, unused, allocate,                                           \
    (CUdeviceptr* block, size_t bytes), (block, bytes))                                            \
  X(cuMemAllocPitch_v2, "cuMemAllocPitch", 3020, unused, allocate_pitched,                         \
    (CUdeviceptr* block, size_t* pitch, size_t width, size_t height, unsigned element),            \
    (block, pitch, width, height, element))                                                        \
  X(cuMemFree_v2, "cuMemFree", 3020, unused, release, (CUdeviceptr block), (block))                \
  X(cuMemAllocAsync, "cuMemAllocAsync", 11020, legacy, allocate_in_order,                          \
    (CUdeviceptr* block, size_t bytes, CUstream stream), (block, bytes, stream))                   \
  X(cuMemAllocAsync_ptsz, "cuMemAllocAsync", 11020, per_thread, allocate_in_order,                 \
    (CUdeviceptr* block, size_t bytes, CUstream stream), (block, bytes, or_own(stream)))           \
  X(cuMemAllocFromPoolAsync, "cuMemAllocFromPoolAsync", 11020, legacy, allocate_from_pool,         \
    (CUdeviceptr* block, size_t bytes, CUmemoryPool pool, CUstream stream),                        \
    (block, bytes, pool, stream))                                                                  \
  X(cuMemAllocFromPoolAsync_ptsz, "cuMemAllocFromPoolAsync", 11020, per_thread,                    \
    allocate_from_pool, (CUdeviceptr* block, size_t bytes, CUmemoryPool pool, CUstream stream),    \
    (block, bytes, pool, or_own(stream)))                                                          \
  X(cuMemFreeAsync, "cuMemFreeAsync", 11020, legacy, release_in_order,                             \
    (CUdeviceptr block, CUstream stream), (block, stream))                                         \
  X(cuMemFreeAsync_ptsz, "cuMemFreeAsync", 11020, per_thread, release_in_order,                    \
    (CUdeviceptr block, CUstream stream), (block, or_own(stream)))                                 \
  X(cuMemAllocManaged, "cuMemAllocManaged", 6000, unused, allocate_managed,                        \
    (CUdeviceptr* block, size_t bytes, unsigned flags), (block, bytes, flags))                     \
  X(cuMemCreate, "cuMemCreate", 10020, unused, allocate_page,                                      \
    (CUmemGenericAllocationHandle* page, size_t bytes, const CUmemAllocationProp* kind,            \
     unsigned long long flags), (page, bytes, kind, flags))                                        \
  X(cuMemGetInfo_v2, "cuMemGetInfo", 3020, unused, describe_memory,                                \
    (size_t* free, size_t* total), (free, total))                                                  \
  X(cuMemGetAddressRange_v2, "cuMemGetAddressRange", 3020, unused, find_range,                     \
    (CUdeviceptr* start, size_t* bytes, CUdeviceptr inside), (start, bytes, inside))               \
  X(cuPointerGetAttribute, "cuPointerGetAttribute", 4000, unused, get_attribute,                   \
    (void* value, CUpointer_attribute attribute, CUdeviceptr inside), (value, attribute, inside))  \
  X(cuPointerGetAttributes, "cuPointerGetAttributes", 7000, unused, get_attributes,                \
    (unsigned count, CUpointer_attribute* attributes, void** values, CUdeviceptr inside),          \
    (count, attributes, values, inside))                                                           \
  X(cuPointerSetAttribute, "cuPointerSetAttribute", 6000, unused, set_attribute,                   \
    (const void* value, CUpointer_attribute attribute, CUdeviceptr inside),                        \
    (value, attribute, inside))                                                                    \
  X(cuMemRetainAllocationHandle, "cuMemRetainAllocationHandle", 11000, unused, retain_page,        \
    (CUmemGenericAllocationHandle* page, void* inside), (page, inside))                            \
  X(cuIpcGetMemHandle, "cuIpcGetMemHandle", 4010, unused, make_ipc_handle,                         \
    (CUipcMemHandle* handle, CUdeviceptr inside), (handle, inside))                                \
  X(cuIpcOpenMemHandle, "cuIpcOpenMemHandle", 4010, unused, open_ipc_handle,                       \
    (CUdeviceptr* block, CUipcMemHandle handle, unsigned flags), (block, handle, flags))           \
  X(cuIpcOpenMemHandle_v2, "cuIpcOpenMemHandle", 11000, unused, open_ipc_handle,                   \
    (CUdeviceptr* block, CUipcMemHandle handle, unsigned flags), (block, handle, flags))           \
  X(cuIpcCloseMemHandle, "cuIpcCloseMemHandle", 4010, unused, close_ipc_handle,                    \
    (CUdeviceptr block), (block))                                                                  \
  X(cuCtxEnablePeerAccess, "cuCtxEnablePeerAccess", 4000, unused, enable_peer,                     \
    (CUcontext owner, unsigned flags), (owner, flags))                                             \
  X(cuMemPoolSetAccess, "cuMemPoolSetAccess", 11020, unused, open_driver_pool,                     \
    (CUmemoryPool pool, const CUmemAccessDesc* rights, size_t count), (pool, rights, count))       \
  X(cuMemPoolGetAttribute, "cuMemPoolGetAttribute", 11020, unused, describe_driver_pool,           \
    (CUmemoryPool pool, CUmemPool_attribute attribute, void* value), (pool, attribute, value))     \
  X(cuMemPoolSetAttribute, "cuMemPoolSetAttribute", 11020, unused, adjust_driver_pool,             \
    (CUmemoryPool pool, CUmemPool_attribute attribute, void* value), (pool, attribute, value))     \
  X(cuMemPoolTrimTo, "cuMemPoolTrimTo", 11020, unused, trim_driver_pool,                           \
    (CUmemoryPool pool, size_t keep), (pool, keep))                                                \
  X(cuDevicePrimaryCtxReset, "cuDevicePrimaryCtxReset", 7000, unused, reset_device,                \
    (CUdevice device), (device))                                                                   \
  X(cuDevicePrimaryCtxReset_v2, "cuDevicePrimaryCtxReset", 11000, unused, reset_device,            \
    (CUdevice device), (device))                                                                   \
  X(cuStreamBeginCapture_v2, "cuStreamBeginCapture", 10010, legacy, begin_capture,                 \
    (CUstream stream, CUstreamCaptureMode mode), (stream, mode))                                   \
  X(cuStreamBeginCapture_v2_ptsz, "cuStreamBeginCapture", 10010, per_thread, begin_capture,        \
    (CUstream stream, CUstreamCaptureMode mode), (or_own(stream), mode))                           \
  X(cuStreamBeginCaptureToGraph, "cuStreamBeginCaptureToGraph", 12030, legacy, begin_capture,      \
    (CUstream stream, CUgraph graph, const CUgraphNode* after, const CUgraphEdgeData_st* edges,    \
     size_t count, CUstreamCaptureMode mode), (stream, graph, after, edges, count, mode))          \
  X(cuStreamBeginCaptureToGraph_ptsz, "cuStreamBeginCaptureToGraph", 12030, per_thread,            \
    begin_capture,                                                                                 \
    (CUstream stream, CUgraph graph, const CUgraphNode* after, const CUgraphEdgeData_st* edges,    \
     size_t count, CUstreamCaptureMode mode), (or_own(stream), graph, after, edges, count, mode))  \
  X(cuStreamEndCapture, "cuStreamEndCapture", 10000, legacy, end_capture,                          \
    (CUstream stream, CUgraph* graph), (stream, graph))                                            \
  X(cuStreamEndCapture_ptsz, "cuStreamEndCapture", 10000, per_thread, end_capture,                 \
    (CUstream stream, CUgraph* graph), (or_own(stream), graph))

// The calls in which the driver itself may take much of the device's memory: a launch for its
// kernel's code and stack, a graph for its blocks. They reach this layer only once they have run
// out.
#define MILLPOND_RETRIED_CALLS(X)                                                                  \
  MILLPOND_RETRY(X, cuArrayCreate_v2, "cuArrayCreate", 3020,                                       \
    (CUarray* array, const CUDA_ARRAY_DESCRIPTOR* shape), (array, shape))                          \
  MILLPOND_RETRY(X, cuArray3DCreate_v2, "cuArray3DCreate", 3020,                                   \
    (CUarray* array, const CUDA_ARRAY3D_DESCRIPTOR* shape), (array, shape))                        \
  MILLPOND_RETRY(X, cuMipmappedArrayCreate, "cuMipmappedArrayCreate", 5000,                        \
    (CUmipmappedArray* array, const CUDA_ARRAY3D_DESCRIPTOR* shape, unsigned levels),              \
    (array, shape, levels))                                                                        \
  MILLPOND_RETRY(X, cuCtxCreate_v2, "cuCtxCreate", 3020,                                           \
    (CUcontext* context, unsigned flags, CUdevice device), (context, flags, device))               \
  MILLPOND_RETRY(X, cuCtxCreate_v3, "cuCtxCreate", 11040,                                          \
    (CUcontext* context, CUexecAffinityParam* shares, int count, unsigned flags, CUdevice device), \
    (context, shares, count, flags, device))                                                       \
  MILLPOND_RETRY(X, cuCtxCreate_v4, "cuCtxCreate", 12050,                                          \
    (CUcontext* context, CUctxCreateParams_st* options, unsigned flags, CUdevice device),          \
    (context, options, flags, device))                                                             \
  MILLPOND_RETRY(X, cuCtxSetLimit, "cuCtxSetLimit", 3010,                                          \
    (CUlimit limit, size_t value), (limit, value))                                                 \
  MILLPOND_RETRY(X, cuModuleLoad, "cuModuleLoad", 2000,                                            \
    (CUmodule* loaded, const char* file), (loaded, file))                                          \
  MILLPOND_RETRY(X, cuModuleLoadData, "cuModuleLoadData", 2000,                                    \
    (CUmodule* loaded, const void* code), (loaded, code))                                          \
  MILLPOND_RETRY(X, cuModuleLoadDataEx, "cuModuleLoadDataEx", 2010,                                \
    (CUmodule* loaded, const void* code, unsigned count, CUjit_option* options, void** values),    \
    (loaded, code, count, options, values))                                                        \
  MILLPOND_RETRY(X, cuModuleLoadFatBinary, "cuModuleLoadFatBinary", 2000,                          \
    (CUmodule* loaded, const void* code), (loaded, code))                                          \
  MILLPOND_RETRY(X, cuModuleGetFunction, "cuModuleGetFunction", 2000,                              \
    (CUfunction* function, CUmodule loaded, const char* name), (function, loaded, name))           \
  MILLPOND_RETRY(X, cuLibraryGetModule, "cuLibraryGetModule", 12000,                               \
    (CUmodule* loaded, CUlibrary library), (loaded, library))                                      \
  MILLPOND_RETRY(X, cuKernelGetFunction, "cuKernelGetFunction", 12000,                             \
    (CUfunction* function, CUkernel kernel), (function, kernel))                                   \
  MILLPOND_RETRY(X, cuGraphInstantiateWithFlags, "cuGraphInstantiateWithFlags", 11040,             \
    (CUgraphExec* made, CUgraph graph, unsigned long long flags), (made, graph, flags))            \
  MILLPOND_RETRY_ON_STREAM(X, cuGraphInstantiateWithParams, 12000, 12000,                          \
    (CUgraphExec* made, CUgraph graph, CUDA_GRAPH_INSTANTIATE_PARAMS* options),                    \
    (made, graph, options))                                                                        \
  MILLPOND_RETRY_ON_STREAM(X, cuGraphUpload, 11010, 11010,                                         \
    (CUgraphExec graph, CUstream stream), (graph, stream))                                         \
  MILLPOND_RETRY_ON_STREAM(X, cuGraphLaunch, 10000, 10000,                                         \
    (CUgraphExec graph, CUstream stream), (graph, stream))                                         \
  MILLPOND_RETRY_ON_STREAM(X, cuLaunchKernel, 4000, 7000,                                          \
    (CUfunction kernel, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,           \
     unsigned bz, unsigned shared, CUstream stream, void** values, void** extra),                  \
    (kernel, gx, gy, gz, bx, by, bz, shared, stream, values, extra))                               \
  MILLPOND_RETRY_ON_STREAM(X, cuLaunchCooperativeKernel, 9000, 9000,                               \
    (CUfunction kernel, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,           \
     unsigned bz, unsigned shared, CUstream stream, void** values),                                \
    (kernel, gx, gy, gz, bx, by, bz, shared, stream, values))                                      \
  MILLPOND_RETRY_ON_STREAM(X, cuLaunchKernelEx, 11060, 11060,                                      \
    (const CUlaunchConfig* shape, CUfunction kernel, void** values, void** extra),                 \
    (shape, kernel, values, extra))

#define MILLPOND_RETRY(X, exported, looked_up, version, ...)                                       \
  X(exported, looked_up, version, unused, retry_with_room, __VA_ARGS__)
#define MILLPOND_RETRY_ON_STREAM(X, name, version, per_thread_version, ...)                        \
  X(name, #name, version, legacy, retry_with_room, __VA_ARGS__)                                    \
  X(name##_ptsz, #name, per_thread_version, per_thread, retry_with_room, __VA_ARGS__)
// clang-format on

#define MILLPOND_INTERCEPTED_CALLS(X) MILLPOND_HANDLED_CALLS(X) MILLPOND_RETRIED_CALLS(X)

// The headers of CUDA 12.0 lack them.
struct CUctxCreateParams_st;
struct CUgraphEdgeData_st;

namespace millpond::intercept {

template <class Signature>
struct handler_of;

template <class... Arguments>
struct handler_of<CUresult(Arguments...)> {
  using type = CUresult (*)(CUresult (*)(Arguments...), Arguments...);
};

/// The handler of the call with that exported name, or null. The library exports it as
/// `millpond_find_handler`.
using handler_finder = void* (*)(const char* name);

}  // namespace millpond::intercept
