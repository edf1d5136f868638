// The CUDA runtime calls that PyTorch's allocator makes, over the simulated driver. The two APIs
// share their handles, and the error codes that occur here.

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstdlib>
#include <cstring>

namespace {

thread_local cudaError_t last_error = cudaSuccess;

// Each argument must have the width that the driver takes.
template <class... Arguments>
cudaError_t drive(const char* name, Arguments... arguments) {
  void* function = nullptr;
  cuGetProcAddress(name, &function, CUDA_VERSION, CU_GET_PROC_ADDRESS_LEGACY_STREAM, nullptr);
  if (function == nullptr) std::abort();
  const CUresult result = reinterpret_cast<CUresult (*)(Arguments...)>(function)(arguments...);
  if (result != CUDA_SUCCESS) last_error = static_cast<cudaError_t>(result);
  return static_cast<cudaError_t>(result);
}

CUresult unsupported() { return CUDA_ERROR_NOT_SUPPORTED; }

bool has_context() {
  CUcontext context = nullptr;
  drive("cuInit", 0U);
  drive("cuCtxGetCurrent", &context);
  return context != nullptr;
}

template <class... Arguments>
cudaError_t in_context(const char* name, Arguments... arguments) {
  if (!has_context()) cudaSetDevice(0);
  return drive(name, arguments...);
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)

cudaError_t cudaGetLastError() {
  const cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

const char* cudaGetErrorString(cudaError_t error) {
  const char* text = "unknown error";
  drive("cuGetErrorString", error, &text);
  return text;
}

const char* cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }

cudaError_t cudaDriverGetVersion(int* version) { return drive("cuDriverGetVersion", version); }

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function,
                                             unsigned /*version*/, unsigned long long flags,
                                             cudaDriverEntryPointQueryResult* status) {
  cuGetProcAddress(name, function, CUDA_VERSION, flags, nullptr);
  // PyTorch wants them all to exist, though its allocator calls few.
  if (*function == nullptr) *function = reinterpret_cast<void*>(&unsupported);
  *status = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  drive("cuInit", 0U);
  return drive("cuDeviceGetCount", count);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  *properties = {};
  return drive("cuDeviceTotalMem", &properties->totalGlobalMem, device);
}

cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return has_context() ? drive("cuCtxGetDevice", device) : cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  CUcontext context = nullptr;
  const cudaError_t error = drive("cuDevicePrimaryCtxRetain", &context, device);
  return error != cudaSuccess ? error : drive("cuCtxSetCurrent", context);
}

cudaError_t cudaDeviceSynchronize() { return in_context("cuCtxSynchronize"); }

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned flags) {
  CUcontext context = nullptr;
  const cudaError_t error = drive("cuDevicePrimaryCtxRetain", &context, peer);
  return error != cudaSuccess ? error : in_context("cuCtxEnablePeerAccess", context, flags);
}

cudaError_t cudaMemGetInfo(size_t* free_bytes, size_t* total_bytes) {
  return in_context("cuMemGetInfo", free_bytes, total_bytes);
}

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  return in_context("cuMemAlloc", pointer, bytes);
}

cudaError_t cudaFree(void* pointer) { return in_context("cuMemFree", pointer); }

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t bytes, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  return in_context("cuMemcpyAsync", target, source, bytes, stream);
}

// The simulator's handle is the address, so the one process can play the receiver too.
cudaError_t cudaIpcOpenMemHandle(void** pointer, cudaIpcMemHandle_t handle, unsigned /*flags*/) {
  std::memcpy(static_cast<void*>(pointer), handle.reserved, sizeof *pointer);
  return cudaSuccess;
}

cudaError_t cudaIpcCloseMemHandle(void* /*pointer*/) { return cudaSuccess; }

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -1;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int /*priority*/) {
  return in_context("cuStreamCreate", stream, flags);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return in_context("cuStreamIsCapturing", stream, status);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t** ends,
                                     const cudaGraphEdgeData** /*edges*/, size_t* end_count) {
  // The simulator's graphs have no nodes.
  if (ends != nullptr) *ends = nullptr;
  if (end_count != nullptr) *end_count = 0;
  return in_context("cuStreamGetCaptureInfo", stream, status, id, graph,
                    static_cast<void*>(nullptr), static_cast<void*>(nullptr));
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return drive("cuThreadExchangeStreamCaptureMode", mode);
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  return in_context("cuEventCreate", event, flags);
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return in_context("cuEventRecord", event, stream);
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned /*flags*/) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) { return in_context("cuEventQuery", event); }

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return in_context("cuEventSynchronize", event);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) { return in_context("cuEventDestroy", event); }

// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
