#include "pool/soak/soak.hpp"

#include <algorithm>
#include <cstring>
#include <iostream>
#include <thread>

#include "gpu/harness.hpp"

namespace millpond::gpu {
namespace {

using namespace std::chrono_literals;

soak::kernels pattern_kernels() {
  return {.write =
              [](stream_ref stream, soak::block target) {
                block written{target.pointer, target.bytes};
                write(stream, written);
                return written.seed;
              },
          .check =
              [](stream_ref stream, soak::block source) {
                check(stream, {source.pointer, source.bytes, source.seed});
              },
          .delay = delay,
          .scribble = [](soak::block target) { std::memset(target.pointer, 0, target.bytes); }};
}

// The driver frees some things from a thread of its own, a little later.
std::size_t settled_free_bytes() {
  for (int round = 0; round < 10; ++round) {
    require(cudaDeviceSynchronize());
    std::this_thread::sleep_for(20ms);
  }
  return device_free_bytes();
}

class gpu_soak : public backend_test {
 protected:
  static void soak_for(std::chrono::duration<double> time, const char* name) {
    const soak::outcome result = soak::run(GetParam(), time, pattern_kernels());
    std::cout << name << ", " << time.count() << " s:\n" << result.tally << std::flush;
    EXPECT_TRUE(result.failures.empty()) << name << ":\n" << result.failures;
    EXPECT_FALSE(take_mismatch()) << name << ": a block lost its pattern";
  }
};

TEST_P(gpu_soak, sixteen_threads_under_a_tight_limit_lose_no_pattern_and_no_memory) {
  const auto time = soak::length(5s);
  const std::size_t cold = settled_free_bytes();
  soak::stretch_driver(pattern_kernels());
  const std::size_t stretched = settled_free_bytes();
  soak_for(std::min(time / 5, std::chrono::duration<double>{2s}), "The warm-up");
  if (HasFailure()) return;

  const std::size_t before = settled_free_bytes();
  soak_for(time, "The soak");
  const std::size_t after = settled_free_bytes();
  std::cout << "Free on the device, in KiB: " << cold / kib << " at first, " << stretched / kib
            << " after the driver's warm-up, " << before / kib << " after the pools', and "
            << after / kib << " after the soak\n";
  EXPECT_GE(after, before) << "The device has lost " << before - after << " bytes";
}

INSTANTIATE_TEST_SUITE_P(, gpu_soak, both_backends(), testing::PrintToStringParamName{});

}  // namespace
}  // namespace millpond::gpu
