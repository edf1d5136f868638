// The newest CCCL's buffer and CUB over our resources, and its resources under ours.

#include <cuda_runtime_api.h>
#include <gtest/gtest.h>

#include <cstddef>
#include <type_traits>

#include <cub/device/device_reduce.cuh>
#include <cuda/buffer>
#include <cuda/memory_resource>

#include <millpond/millpond.hpp>

namespace millpond::test {
namespace {

using cuda::mr::device_accessible;
using cuda::mr::host_accessible;

static_assert(CCCL_VERSION / 1000 == MILLPOND_EXPECTED_CCCL, "another CCCL hides the pinned one");

constexpr int count = 1 << 20;

class cccl_on_gpu : public testing::Test {
 protected:
  void SetUp() override {
    if (device_count() == 0) GTEST_SKIP() << "There is no GPU.";
    ASSERT_EQ(cudaSetDevice(0), cudaSuccess);
  }
};

int read(const int* value, const stream& queue) {
  int copy = 0;
  EXPECT_EQ(cudaMemcpyAsync(&copy, value, sizeof copy, cudaMemcpyDefault, queue.get()),
            cudaSuccess);
  queue.synchronize();
  return copy;
}

template <class Resource>
cudaError_t sum(const int* input, int* output, const stream& queue, const Resource& resource) {
  const cuda::std::execution::env environment{
      cuda::stream_ref{queue.get()},
      cuda::std::execution::prop{cuda::mr::get_memory_resource, resource}};
  return cub::DeviceReduce::Sum(input, output, count, environment);
}

TEST_F(cccl_on_gpu, a_buffer_draws_on_the_pool) {
  device_pool pool;
  const stream queue;
  {
    auto sevens = cuda::make_buffer<int>(queue.get(), pool, count, 7);
    static_assert(std::is_same_v<decltype(sevens), cuda::buffer<int, device_accessible>>);
    EXPECT_EQ(pool.usage().live_bytes, count * sizeof(int));
    EXPECT_EQ(read(sevens.data() + count - 1, queue), 7);
  }
  EXPECT_EQ(pool.usage().live_bytes, 0U);
}

TEST_F(cccl_on_gpu, a_buffer_in_a_synchronous_pinned_resource_is_read_by_the_host) {
  pinned_resource pinned;
  const stream queue;
  auto sevens = cuda::make_buffer<int>(queue.get(), pinned, count, 7);
  static_assert(
      std::is_same_v<decltype(sevens), cuda::buffer<int, device_accessible, host_accessible>>);
  queue.synchronize();
  EXPECT_EQ(sevens.data()[count - 1], 7);
}

TEST_F(cccl_on_gpu, a_buffer_draws_on_the_pinned_pool) {
  pinned_pool pool;
  const stream queue;
  auto sevens = cuda::make_buffer<int>(queue.get(), pool, count, 7);
  queue.synchronize();
  EXPECT_EQ(sevens.data()[count - 1], 7);
  EXPECT_EQ(pool.usage().live_bytes, count * sizeof(int));
}

TEST_F(cccl_on_gpu, cub_takes_its_temporaries_from_the_environment) {
  device_pool pool;
  const stream queue;
  auto threes = cuda::make_buffer<int>(queue.get(), pool, count, 3);
  auto total = cuda::make_buffer<int>(queue.get(), pool, 1, 0);

  const device_pool temporaries;
  ASSERT_EQ(sum(threes.data(), total.data(), queue, any_resource{temporaries}), cudaSuccess);
  EXPECT_EQ(read(total.data(), queue), 3 * count);
  EXPECT_GT(temporaries.usage().peak_held_bytes, 0U);
  EXPECT_EQ(temporaries.usage().live_blocks, 0U);

  EXPECT_EQ(sum(threes.data(), total.data(), queue, any_resource<>{}), cudaErrorMemoryAllocation);
}

TEST_F(cccl_on_gpu, cccls_pool_is_an_upstream) {
  const stream queue;
  caching_pool cache{cuda::device_default_memory_pool(cuda::device_ref{0})};
  static_assert(std::is_same_v<decltype(cache), caching_pool<memory_access::device>>);
  {
    auto sevens = cuda::make_buffer<int>(queue.get(), cache, count, 7);
    EXPECT_EQ(read(sevens.data() + count - 1, queue), 7);
  }
  EXPECT_GE(cache.release(), count * sizeof(int));
}

}  // namespace
}  // namespace millpond::test
