#include "harness/timing.hpp"

#include <algorithm>
#include <cstddef>
#include <utility>

namespace millpond::bench {

double clock_cost_ns() {
  std::vector<double> samples(10'000);
  for (double& sample : samples) sample = nanoseconds_since(clock::now());
  return percentile(std::move(samples), 0.5);
}

double percentile(std::vector<double> values, double fraction) {
  const auto rank = static_cast<std::size_t>(fraction * static_cast<double>(values.size()));
  const auto at = values.begin() + static_cast<std::ptrdiff_t>(std::min(rank, values.size() - 1));
  std::nth_element(values.begin(), at, values.end());
  return *at;
}

}  // namespace millpond::bench
