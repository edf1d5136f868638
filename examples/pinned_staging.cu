// Uploads batches through pinned host memory in two ways, and checks what arrives.

#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstddef>
#include <cstdio>
#include <exception>
#include <stdexcept>
#include <vector>

#include <millpond/default_pool.hpp>
#include <millpond/host_allocator.hpp>
#include <millpond/pinned_pool.hpp>
#include <millpond/size.hpp>
#include <millpond/stream.hpp>

namespace {

constexpr std::size_t batches = 64;
constexpr std::size_t batch_length = 100'000;
constexpr std::size_t batch_bytes = batch_length * sizeof(std::size_t);

void copy(void* target, const void* source, std::size_t bytes, const millpond::stream& stream) {
  const cudaError_t status =
      cudaMemcpyAsync(target, source, bytes, cudaMemcpyDefault, stream.get());
  if (status != cudaSuccess) throw std::runtime_error{cudaGetErrorString(status)};
}

bool run() {
  const millpond::stream stream;
  millpond::device_pool device_memory = millpond::default_pool();
  auto* const on_device =
      static_cast<std::size_t*>(device_memory.allocate(stream, batches * batch_bytes));

  // Short-lived staging comes from the pool. At its limit it waits for earlier copies.
  millpond::pinned_pool_options options;
  options.limit = std::size_t{16} << 20;
  const millpond::pinned_pool pool{options};
  using staging_allocator = millpond::host_allocator<std::size_t, millpond::pinned_pool>;
  for (std::size_t batch = 0; batch < batches; ++batch) {
    const std::vector<std::size_t, staging_allocator> staging(batch_length, batch,
                                                              staging_allocator{pool, stream});
    copy(on_device + batch * batch_length, staging.data(), batch_bytes, stream);
    // The vector dies here with no wait. Its block is reused only once the copy has ended.
  }

  // A long-lived buffer needs no pool: by default the allocator uses `pinned_resource`.
  std::vector<std::size_t, millpond::host_allocator<std::size_t>> result(batches * batch_length);
  copy(result.data(), on_device, batches * batch_bytes, stream);
  device_memory.deallocate(stream, on_device, batches * batch_bytes);
  stream.synchronize();

  std::printf("Uploaded %s through %s of pinned memory\n",
              millpond::format_size(batches * batch_bytes).c_str(),
              millpond::format_size(pool.usage().peak_held_bytes).c_str());
  std::size_t index = 0;
  return std::all_of(result.begin(), result.end(),
                     [&](std::size_t value) { return value == index++ / batch_length; });
}

}  // namespace

int main() {
  try {
    if (millpond::device_count() == 0) {
      std::puts("This example needs a GPU.");
      return 77;
    }
    if (run()) return 0;
    std::fputs("The batches arrived damaged.\n", stderr);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
  }
  return 1;
}
