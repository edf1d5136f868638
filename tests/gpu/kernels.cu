#include "gpu/kernels.hpp"

#include <algorithm>

namespace millpond::gpu {
namespace {

// The seed is mixed first, so that no pattern is a shifted copy of another.
__device__ std::uint32_t pattern_word(std::uint32_t seed, std::size_t index) {
  const std::uint64_t mixed = (std::uint64_t{seed} << 32U | 1U) * 0x9E3779B97F4A7C15U + index;
  return static_cast<std::uint32_t>((mixed ^ mixed >> 29U) * 0xBF58476D1CE4E5B9U >> 32U);
}

__device__ std::size_t first_index() { return std::size_t{blockIdx.x} * blockDim.x + threadIdx.x; }
__device__ std::size_t stride() { return std::size_t{gridDim.x} * blockDim.x; }

__device__ std::uint64_t now_in_nanoseconds() {
  std::uint64_t time = 0;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

__global__ void write_kernel(std::uint32_t* words, std::size_t count, std::uint32_t seed) {
  for (std::size_t i = first_index(); i < count; i += stride()) words[i] = pattern_word(seed, i);
}

__global__ void check_kernel(const std::uint32_t* words, std::size_t count, std::uint32_t seed,
                             volatile std::uint32_t* failed_seed) {
  for (std::size_t i = first_index(); i < count; i += stride()) {
    if (words[i] != pattern_word(seed, i)) {
      *failed_seed = seed;
      return;
    }
  }
}

__global__ void wait_kernel(volatile std::uint32_t* open, std::uint64_t nanoseconds) {
  const std::uint64_t start = now_in_nanoseconds();
  while (*open == 0 && now_in_nanoseconds() - start < nanoseconds) __nanosleep(2000);
  *open = 1;
}

template <class... Parameters, class... Arguments>
cudaError_t launch(void (*kernel)(Parameters...), std::size_t items, cudaStream_t stream,
                   Arguments... arguments) {
  constexpr std::size_t threads = 256;
  constexpr std::size_t most_blocks = 512;
  cudaLaunchConfig_t configuration{};
  configuration.blockDim = static_cast<unsigned>(std::min(items, threads));
  configuration.gridDim = static_cast<unsigned>(std::min((items - 1) / threads + 1, most_blocks));
  configuration.stream = stream;
  return cudaLaunchKernelEx(&configuration, kernel, arguments...);
}

}  // namespace

cudaError_t launch_write(cudaStream_t stream, void* pointer, std::size_t bytes,
                         std::uint32_t seed) {
  const std::size_t count = bytes / sizeof(std::uint32_t);
  return launch(write_kernel, count, stream, static_cast<std::uint32_t*>(pointer), count, seed);
}

cudaError_t launch_check(cudaStream_t stream, const void* pointer, std::size_t bytes,
                         std::uint32_t seed, volatile std::uint32_t* failed_seed) {
  const std::size_t count = bytes / sizeof(std::uint32_t);
  return launch(check_kernel, count, stream, static_cast<const std::uint32_t*>(pointer), count,
                seed, failed_seed);
}

cudaError_t launch_wait(cudaStream_t stream, volatile std::uint32_t* open,
                        std::uint64_t nanoseconds) {
  return launch(wait_kernel, 1, stream, open, nanoseconds);
}

}  // namespace millpond::gpu
