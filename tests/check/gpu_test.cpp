// The checking mode with real kernels, alone and under compute-sanitizer.

#include <gmock/gmock.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <filesystem>

#include "check/poke.hpp"
#include "gpu/harness.hpp"

namespace millpond::gpu {
namespace {

using namespace std::chrono_literals;
using testing::ElementsAre;
using testing::HasSubstr;

// No multiple of the alignment.
constexpr std::size_t odd_size = 100;

/// Sets the mode, unless the test runs under the sanitizer with one given.
class check_gpu : public gpu_test {
 protected:
  void SetUp() override {
    setenv("MILLPOND_CONF", "check:on", 0);
    gpu_test::SetUp();
  }
};

void write_past(std::size_t bytes) {
  device_pool pool{device_id{0}};
  const owned_stream stream = make_stream();
  const block before = allocate_written(pool, stream, bytes);
  const block used = allocate_written(pool, stream, bytes);
  const block after = allocate_written(pool, stream, bytes);
  require(launch_poke(stream.get(), static_cast<char*>(used.pointer) + bytes));
  check_and_free(pool, stream, {before, used, after});
  require(cudaDeviceSynchronize());
}

TEST_F(check_gpu, a_write_past_100_bytes_is_reported) {
  write_past(odd_size);
  EXPECT_THAT(take_reports(),
              ElementsAre(HasSubstr("past the end: 1 byte changed from offset 100")));
}

TEST_F(check_gpu, a_write_past_256_bytes_is_reported) {
  write_past(256);
  EXPECT_THAT(take_reports(),
              ElementsAre(HasSubstr("past the end: 1 byte changed from offset 256")));
}

TEST_F(check_gpu, a_write_after_free_is_reported) {
  device_pool pool{device_id{0}};
  const owned_stream stream = make_stream();
  const block used = allocate_written(pool, stream, odd_size);
  check_and_free(pool, stream, used);
  require(launch_poke(stream.get(), static_cast<char*>(used.pointer) + 7));
  require(cudaDeviceSynchronize());
  pool.trim();
  EXPECT_THAT(take_reports(), ElementsAre(HasSubstr("after free: 1 byte changed from offset 7 ")));
}

TEST_F(check_gpu, a_kernel_reads_new_and_freed_memory_as_nan) {
  device_pool pool{device_id{0}};
  const owned_stream stream = make_stream();
  auto* const result = static_cast<float*>(pool.allocate_sync(sizeof(float)));
  const auto incremented = [&](const float* source) {
    float value = 0;
    require(launch_increment(stream.get(), source, result));
    require(cudaStreamSynchronize(stream.get()));
    require(cudaMemcpy(&value, result, sizeof value, cudaMemcpyDeviceToHost));
    return value;
  };
  auto* const used = static_cast<float*>(pool.allocate(stream, 4 * mib));
  EXPECT_TRUE(std::isnan(incremented(used + mib - 1)));
  require(cudaMemsetAsync(used, 0, 4 * mib, stream.get()));
  EXPECT_EQ(incremented(used), 1);
  pool.deallocate(stream, used, 4 * mib);
  EXPECT_TRUE(std::isnan(incremented(used)));
  pool.deallocate_sync(result, sizeof(float));
}

TEST_F(check_gpu, no_call_waits_for_a_busy_stream) {
  device_pool pool = make_pool(pool_backend::virtual_memory, 64 * mib);
  const owned_stream stream = make_stream();
  gate held{stream, 2s};
  for (int round = 0; round < 4; ++round) {
    check_and_free(pool, stream, allocate_written(pool, stream, 40 * mib));
    check_and_free(pool, stream, allocate_written(pool, stream, odd_size));
  }
  EXPECT_TRUE(held.is_closed());
  held.open();
  pool.trim();
  EXPECT_EQ(pool.usage().held_bytes, 0);
}

// These run in one process under the sanitizer.
using correct_code = check_gpu;

TEST_F(correct_code, frees_right_after_a_launch_and_reuses_the_memory) {
  device_pool pool = make_pool(pool_backend::automatic, 32 * mib);
  const owned_stream stream = make_stream();
  delay(stream, 20ms);
  for (int round = 0; round < 4; ++round) {
    for (const std::size_t bytes : {odd_size, 256UL, 20 * mib}) {
      check_and_free(pool, stream, allocate_written(pool, stream, bytes));
    }
  }
  pool.trim();
  EXPECT_EQ(pool.usage().held_bytes, 0);
}

TEST_F(correct_code, frees_a_block_that_a_second_stream_still_uses) {
  device_pool pool = make_pool(pool_backend::automatic, 32 * mib);
  const owned_stream stream = make_stream();
  owned_stream reader = make_stream();
  const block shared = allocate_written(pool, stream, 20 * mib);
  require(cudaStreamSynchronize(stream.get()));
  pool.use_on(shared.pointer, reader);
  delay(reader, 20ms);
  check(reader, shared);
  pool.deallocate(stream, shared.pointer, shared.bytes);
  reader.reset();
  check_and_free(pool, stream, allocate_written(pool, stream, 20 * mib));
  EXPECT_FALSE(take_mismatch());
}

TEST_F(correct_code, replays_a_graph_whose_blocks_were_freed_in_its_capture) {
  device_pool pool{device_id{0}};
  const owned_stream stream = make_stream();
  const owned_stream outside = make_stream();
  const block older = allocate_written(pool, stream, odd_size);

  require(cudaStreamBeginCapture(stream.get(), cudaStreamCaptureModeGlobal));
  for (const std::size_t bytes : {4 * kib, odd_size, 8 * kib}) {
    check_and_free(pool, stream, allocate_written(pool, stream, bytes));
  }
  check_and_free(pool, stream, older);
  const block output = allocate_written(pool, stream, odd_size);
  check_and_free(pool, outside, allocate_written(pool, outside, odd_size));
  cudaGraph_t graph = nullptr;
  require(cudaStreamEndCapture(stream.get(), &graph));
  cudaGraphExec_t executable = nullptr;
  require(cudaGraphInstantiate(&executable, graph, 0));

  for (int launch = 0; launch < 3; ++launch) {
    const block between = allocate_written(pool, stream, 4 * kib);
    require(cudaGraphLaunch(executable, stream.get()));
    check_and_free(pool, stream, between);
  }
  check_and_free(pool, stream, output);
  EXPECT_FALSE(take_mismatch());
  require(cudaGraphExecDestroy(executable));
  require(cudaGraphDestroy(graph));
}

class sanitizer : public check_gpu {
 protected:
  void SetUp() override {
    if (run("command -v compute-sanitizer").status != 0) {
      GTEST_SKIP() << "compute-sanitizer is not on PATH";
    }
    check_gpu::SetUp();
  }

  struct outcome {
    int status = -1;
    std::string output;
  };

  static outcome run(const std::string& command) {
    outcome result;
    std::FILE* const pipe = popen((command + " 2>&1").c_str(), "r");  // NOLINT
    if (pipe == nullptr) return result;
    for (int next = 0; (next = std::fgetc(pipe)) != EOF;) result.output += static_cast<char>(next);
    result.status = pclose(pipe);
    return result;
  }

  /// Runs some of this program's tests under memcheck.
  static outcome sanitize(const std::string& mode, const std::string& tests,
                          const std::string& flags = "") {
    setenv("MILLPOND_TEST_PROGRAM", std::filesystem::read_symlink("/proc/self/exe").c_str(), 1);
    const std::string tool = "compute-sanitizer --error-exitcode 9 --print-limit 8 " + flags;
    return run("MILLPOND_CONF=check:" + mode + " timeout 60 " + tool +
               " \"$MILLPOND_TEST_PROGRAM\" --gtest_filter='" + tests + "'");
  }

  // The write ends the context, so every later call fails.
  static void expect_one_invalid_write(const std::string& mode, const std::string& test) {
    const outcome result =
        sanitize(mode, "check_gpu." + test, "--report-api-errors no --show-backtrace no");
    EXPECT_THAT(result.output,
                testing::AllOf(HasSubstr("Invalid __global__ write of size 1 "),
                               HasSubstr("poke_kernel"), HasSubstr("ERROR SUMMARY: 1 error")));
  }

  static void expect_silence(const std::string& mode) {
    const outcome result = sanitize(mode, "correct_code.*");
    EXPECT_EQ(result.status, 0) << result.output;
    EXPECT_THAT(result.output, HasSubstr("[  PASSED  ] 3 tests"));
    EXPECT_THAT(result.output, HasSubstr("ERROR SUMMARY: 0 errors"));
  }
};

TEST_F(sanitizer, flags_a_write_past_100_bytes) {
  expect_one_invalid_write("sanitizer", "a_write_past_100_bytes_is_reported");
}

TEST_F(sanitizer, flags_a_write_past_256_bytes_with_a_live_neighbour) {
  expect_one_invalid_write("sanitizer", "a_write_past_256_bytes_is_reported");
}

TEST_F(sanitizer, flags_a_write_after_free) {
  expect_one_invalid_write("sanitizer", "a_write_after_free_is_reported");
}

TEST_F(sanitizer, is_noticed_by_the_checking_mode) {
  expect_one_invalid_write("on", "a_write_past_100_bytes_is_reported");
}

TEST_F(sanitizer, is_silent_on_correct_code) { expect_silence("sanitizer"); }

TEST_F(sanitizer, is_silent_on_guards_and_poison) { expect_silence("on"); }

}  // namespace
}  // namespace millpond::gpu
