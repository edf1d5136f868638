// Knows nothing of millpond. Given an argument, its kernel writes one word past a block.

#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <vector>

namespace {

__global__ void count_up(int* words, int count) {
  for (int at = static_cast<int>(threadIdx.x); at < count; at += static_cast<int>(blockDim.x)) {
    words[at] = at;
  }
}

void require(cudaError_t status) {
  if (status == cudaSuccess) return;
  std::puts(cudaGetErrorName(status));
  std::exit(1);
}

}  // namespace

int main(int words_given, char** /*words*/) {
  long long sum = 0;
  for (const int count : {1000, 3'000'000, 20'000'000}) {
    const std::size_t bytes = count * sizeof(int);
    int* plain = nullptr;
    int* ordered = nullptr;
    require(cudaMalloc(&plain, bytes));
    require(cudaMallocAsync(&ordered, bytes, nullptr));
    count_up<<<1, 1024>>>(plain, count + words_given - 1);
    require(cudaMemcpyAsync(ordered, plain, bytes, cudaMemcpyDefault));
    std::vector<int> seen(count);
    require(cudaMemcpy(seen.data(), ordered, bytes, cudaMemcpyDefault));
    sum += seen.back();
    require(cudaFreeAsync(ordered, nullptr));
    require(cudaFree(plain));
  }
  std::printf("sum %lld\n", sum);
}
