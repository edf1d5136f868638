#include "check/poke.hpp"

namespace millpond::gpu {
namespace {

__global__ void poke_kernel(char* target) { *target = 1; }

__global__ void increment_kernel(const float* source, float* target) { *target = *source + 1; }

}  // namespace

cudaError_t launch_poke(cudaStream_t stream, char* target) {
  poke_kernel<<<1, 1, 0, stream>>>(target);
  return cudaGetLastError();
}

cudaError_t launch_increment(cudaStream_t stream, const float* source, float* target) {
  increment_kernel<<<1, 1, 0, stream>>>(source, target);
  return cudaGetLastError();
}

}  // namespace millpond::gpu
