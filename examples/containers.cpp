// Buffers know their device, their stream and their resource, so it doesn't matter what is current
// when they grow or die.

#include <iostream>
#include <numeric>

#include <millpond/millpond.hpp>

int main() {
  const millpond::device_id last{millpond::device_count() - 1};
  const millpond::stream_pool streams{2, last};
  const millpond::stream_ref upload = streams.get_stream();
  const millpond::stream_ref compute = streams.get_stream();

  millpond::pinned_buffer<float> staging{1000, upload};
  std::iota(staging.begin(), staging.end(), 0.0F);
  millpond::buffer<float> samples{staging, upload};  // on the last device, from its default pool
  samples.set_stream(compute);                       // `compute` now waits for the upload

  const millpond::device_guard elsewhere{millpond::device_id{0}};
  samples.resize(1001);
  samples.set_element(1000, -1.0F);
  const millpond::scalar<std::size_t> count{samples.size(), compute};

  std::cout << count.value() << " samples on device " << samples.device().value() << ", ending in "
            << samples.element(999) << " and " << samples.element(1000) << '\n';
  return samples.element(999) == 999.0F && samples.element(1000) == -1.0F ? 0 : 1;
}
