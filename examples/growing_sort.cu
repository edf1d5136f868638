// Sorts ever longer prefixes of one vector. Every sort needs a larger temporary than the last, so a
// cache that keeps them all runs out of memory. A caching_pool doesn't: there is nothing to catch.

#include <thrust/sort.h>

#include <algorithm>
#include <cstddef>
#include <iostream>
#include <numeric>
#include <vector>

#include <millpond/millpond.hpp>
#include <millpond/thrust.hpp>

int main() {
  if (millpond::device_count() == 0) {
    std::cout << "This example needs a GPU.\n";
    return 77;
  }

  std::vector<std::size_t> descending(500000);
  std::iota(descending.rbegin(), descending.rend(), 0);
  const millpond::stream stream;
  millpond::device_vector<std::size_t> keys(descending, stream);

  millpond::caching_pool_options options;
  options.limit = millpond::parse_size("16MiB");
  millpond::caching_pool pool{millpond::cuda_resource{}, options};

  for (auto end = keys.begin(); end != keys.end();) {
    end += 500;
    thrust::sort(millpond::exec_policy(stream, pool), keys.begin(), end);
  }

  std::cout << "1,000 sorts held at most " << pool.usage().peak_held_bytes << " bytes\n";
  std::cout << "release() gave back " << pool.release() << " bytes\n";
  const thrust::host_vector<std::size_t> sorted = keys.to_host();
  return std::is_sorted(sorted.begin(), sorted.end()) ? 0 : 1;
}
