// The soak of tests/gpu, with the checker in place of patterns.

#include <iostream>

#include "pool/fixture.hpp"
#include "pool/soak/soak.hpp"

namespace millpond::test {
namespace {

using simulated_soak = setting_test;

TEST_P(simulated_soak, sixteen_threads_under_a_tight_limit_race_nowhere_and_leak_nothing) {
  const soak::kernels touches{
      .write =
          [](stream_ref stream, soak::block target) {
            write(stream, {target.pointer, target.bytes});
            return 0U;
          },
      .check =
          [](stream_ref stream, soak::block source) {
            read(stream, {source.pointer, source.bytes});
          },
      .delay = [](stream_ref, std::chrono::microseconds) {},
      .scribble = [](soak::block target) { sim::host_touch(target.pointer, target.bytes); }};
  sim::set_lag(200);
  soak::stretch_driver(touches);
  const soak::outcome result =
      soak::run(backend(), soak::length(std::chrono::milliseconds{500}), touches);
  std::cout << result.tally;
  EXPECT_EQ(result.failures, "");
}

INSTANTIATE_TEST_SUITE_P(, simulated_soak, each_backend(), testing::PrintToStringParamName{});

}  // namespace
}  // namespace millpond::test
