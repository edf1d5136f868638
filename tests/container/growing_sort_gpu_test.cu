#include <thrust/sort.h>

#include <algorithm>
#include <random>
#include <vector>

#include <millpond/thrust.hpp>

#include "container/capped_upstream.hpp"
#include "gpu/harness.hpp"

namespace millpond::gpu {
namespace {

constexpr std::size_t key_count = 500000;

// Each sort needs a temporary a little larger than the last: 200 GB in all.
void sort_growing_prefixes(const any_resource<>& resource) {
  std::vector<std::size_t> expected(key_count);
  std::generate(expected.begin(), expected.end(), std::mt19937_64{1});
  const stream queue;
  buffer<std::size_t> keys{key_count, queue};
  keys.copy_from(expected.data(), key_count);

  for (std::size_t prefix = 5; prefix <= key_count; prefix += 5) {
    thrust::sort(exec_policy_nosync(queue, resource), keys.begin(), keys.begin() + prefix);
  }
  std::sort(expected.begin(), expected.end());
  EXPECT_TRUE(keys.to_host() == expected);
}

using gpu_growing_sort = gpu_test;

TEST_F(gpu_growing_sort, stays_under_a_limit_of_256_mib) {
  const test::capped_upstream upstream{cuda_resource{}, SIZE_MAX};
  caching_pool_options options;
  options.limit = 256 * mib;
  caching_pool<> cache{upstream, options};
  sort_growing_prefixes(cache);

  EXPECT_LE(cache.usage().peak_held_bytes, 256 * mib);
  EXPECT_GT(cache.release(), 0U);
  EXPECT_EQ(upstream.seen().held_bytes, 0U);
}

// The last temporary is over 4 MB, so the cap has room for it but not for the one before it too.
TEST_F(gpu_growing_sort, outlasts_the_refusals_of_a_tight_upstream) {
  const test::capped_upstream upstream{cuda_resource{}, 6 * mib};
  sort_growing_prefixes(caching_pool<>{upstream});
  EXPECT_GT(upstream.seen().retries, 0U);
  EXPECT_EQ(cudaGetLastError(), cudaSuccess);
}

// Thrust throws on any error that is left in the runtime.
TEST_F(gpu_growing_sort, thrust_goes_on_after_the_device_has_refused) {
  const stream queue;
  std::vector<std::size_t> values{3, 1, 2};
  buffer<std::size_t> keys{values.size(), queue};
  keys.copy_from(values.data(), values.size());
  EXPECT_THROW(std::ignore = default_pool().allocate(queue, mib * gib), out_of_memory);
  EXPECT_THROW(std::ignore = cuda_resource{}.allocate(queue, mib * gib), out_of_memory);
  thrust::sort(exec_policy(queue), keys.begin(), keys.end());
  EXPECT_TRUE((keys.to_host() == std::vector<std::size_t>{1, 2, 3}));
}

}  // namespace
}  // namespace millpond::gpu
