#include <thrust/copy.h>
#include <thrust/device_vector.h>
#include <thrust/sort.h>

#include <algorithm>
#include <numeric>
#include <vector>

#include "gpu/kernels.hpp"

namespace millpond::gpu {

bool thrust_sorts(int count) {
  std::vector<int> numbers(static_cast<std::size_t>(count));
  std::iota(numbers.rbegin(), numbers.rend(), 0);
  thrust::device_vector<int> on_device(numbers.begin(), numbers.end());
  thrust::sort(on_device.begin(), on_device.end());
  thrust::copy(on_device.begin(), on_device.end(), numbers.begin());
  return std::is_sorted(numbers.begin(), numbers.end());
}

}  // namespace millpond::gpu
