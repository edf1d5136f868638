// Tests that read the driver's count of free memory assume that nothing else is using the GPU.

#include <algorithm>
#include <optional>
#include <tuple>
#include <utility>

#include "gpu/harness.hpp"
#include "gpu/kernels.hpp"

namespace millpond::gpu {
namespace {

// The driver's page tables come out of the same count.
constexpr std::size_t tolerance = 64 * mib;

/// Allocates until the pool refuses, and returns the refusal. Gives up after 4 GiB.
std::optional<out_of_memory> fill(device_pool& pool, stream_ref stream, std::vector<block>& taken) {
  try {
    while (taken.size() < 128) taken.push_back(allocate_written(pool, stream, 32 * mib));
  } catch (const out_of_memory& error) {
    return error;
  }
  return std::nullopt;
}

using gpu_memory = backend_test;

TEST_P(gpu_memory, blocks_of_every_size_and_alignment_hold_their_patterns) {
  device_pool pool = make_pool(GetParam());
  const owned_stream stream = make_stream();
  std::vector<std::pair<block, std::size_t>> blocks;
  for (const std::size_t alignment : {std::size_t{1}, 4 * kib, 2 * mib}) {
    for (std::size_t bytes = 4; bytes < gib; bytes = bytes * 3 + 4) {
      block target{pool.allocate(stream, bytes, alignment), bytes};
      EXPECT_EQ(
          reinterpret_cast<std::uintptr_t>(target.pointer) % std::max(alignment, default_alignment),
          0U);
      write(stream, target);
      blocks.emplace_back(target, alignment);
    }
  }

  for (const auto& [target, alignment] : blocks) {
    check(stream, target);
    pool.deallocate(stream, target.pointer, target.bytes, alignment);
  }
  EXPECT_FALSE(take_mismatch());
}

TEST_P(gpu_memory, copies_cross_the_pages_under_a_block) {
  constexpr std::size_t bytes = 96 * mib;
  device_pool pool = make_pool(GetParam());
  const owned_stream stream = make_stream();
  // Growth in small steps puts many pages under the blocks that follow.
  for (std::size_t held = 8 * mib; held <= 2 * bytes; held += 8 * mib) pool.reserve(held);
  const block source = allocate_written(pool, stream, bytes);
  const block copy{pool.allocate(stream, bytes), bytes, source.seed};
  std::vector<std::byte> host(bytes);

  require(cudaMemcpyAsync(host.data(), source.pointer, bytes, cudaMemcpyDefault, stream.get()));
  require(cudaMemsetAsync(source.pointer, 0, bytes, stream.get()));
  require(cudaMemcpyAsync(copy.pointer, host.data(), bytes, cudaMemcpyDefault, stream.get()));
  require(cudaMemcpyAsync(source.pointer, copy.pointer, bytes, cudaMemcpyDefault, stream.get()));

  check_and_free(pool, stream, {source, copy});
  EXPECT_FALSE(take_mismatch());
}

TEST_P(gpu_memory, out_of_memory_leaves_the_runtime_clean) {
  device_pool pool = make_pool(GetParam());
  const owned_stream stream = make_stream();
  const block live = allocate_written(pool, stream, mib);

  try {
    std::ignore = pool.allocate(stream, mib * gib);
    FAIL() << "A petabyte was allocated";
  } catch (const out_of_memory& error) {
    EXPECT_EQ(error.reason(), out_of_memory_reason::device_full);
    EXPECT_EQ(error.figures().live_bytes, mib);
    EXPECT_GT(error.figures().device_free_bytes, 0U);
  }

  EXPECT_EQ(cudaPeekAtLastError(), cudaSuccess);
  EXPECT_TRUE(thrust_sorts(1000));
  check_and_free(pool, stream, live);
}

TEST_P(gpu_memory, idle_memory_is_taken_back_before_the_limit_refuses) {
  device_pool pool = make_pool(GetParam(), gib);
  const owned_stream stream = make_stream();
  check_and_free(pool, stream, allocate_written(pool, stream, 512 * mib));

  std::vector<block> taken{allocate_written(pool, stream, 768 * mib)};
  const std::optional<out_of_memory> refusal = fill(pool, stream, taken);

  ASSERT_TRUE(refusal);
  EXPECT_EQ(refusal->reason(), out_of_memory_reason::limit);
  EXPECT_LE(pool.usage().peak_held_bytes, gib);
  EXPECT_EQ(cudaPeekAtLastError(), cudaSuccess);
  check_and_free(pool, stream, taken);
}

TEST_P(gpu_memory, headroom_is_left_for_others) {
  const owned_stream stream = make_stream();
  // Also drains what dead pools have left, which would come free in the middle of the test.
  make_pool(GetParam()).trim();
  if (device_free_bytes() < 2 * gib) GTEST_SKIP() << "Needs 2 GiB of free device memory";
  pool_options options;
  options.backend = GetParam();
  options.headroom = device_free_bytes() - gib;
  device_pool pool{device_id{0}, options};

  std::vector<block> taken;
  const std::optional<out_of_memory> refusal = fill(pool, stream, taken);

  ASSERT_TRUE(refusal);
  EXPECT_EQ(refusal->reason(), out_of_memory_reason::device_full);
  EXPECT_GE(device_free_bytes() + tolerance, *options.headroom);
  EXPECT_GE(pool.usage().live_bytes + 2 * tolerance, gib);
  void* others = nullptr;
  EXPECT_EQ(cudaMalloc(&others, 256 * mib), cudaSuccess);
  require(cudaFree(others));
  check_and_free(pool, stream, taken);
}

TEST_P(gpu_memory, trim_gives_memory_back_to_the_driver) {
  device_pool pool = make_pool(GetParam());
  const owned_stream stream = make_stream();
  const block large = allocate_written(pool, stream, gib);
  const std::size_t free_before = device_free_bytes();
  delay(stream, std::chrono::milliseconds{50});
  check_and_free(pool, stream, large);

  EXPECT_GE(pool.trim(), gib);

  EXPECT_EQ(pool.usage().held_bytes, 0U);
  EXPECT_GE(device_free_bytes() + tolerance, free_before + gib);
}

TEST_P(gpu_memory, tiny_block_pins_no_large_one_through_a_trim) {
  device_pool pool = make_pool(GetParam());
  const owned_stream stream = make_stream();
  check_and_free(pool, stream, allocate_written(pool, stream, gib));
  const block tiny = allocate_written(pool, stream, 512);
  const std::size_t free_before = device_free_bytes();

  pool.trim();

  EXPECT_LE(pool.usage().held_bytes, 16 * mib);
  EXPECT_GE(device_free_bytes() + tolerance, free_before + gib);
  check_and_free(pool, stream, tiny);
}

TEST_P(gpu_memory, pool_dies_with_work_pending_and_its_memory_comes_back) {
  const owned_stream stream = make_stream();
  std::optional<device_pool> pool = make_pool(GetParam());
  block target{pool->allocate(stream, gib), gib};
  const std::size_t free_before = device_free_bytes();
  gate held{stream};
  write(stream, target);
  check_and_free(*pool, stream, target);

  pool.reset();

  held.open();
  EXPECT_FALSE(take_mismatch());
  make_pool(GetParam()).trim();
  EXPECT_GE(device_free_bytes() + tolerance, free_before + gib);
}

INSTANTIATE_TEST_SUITE_P(, gpu_memory, both_backends(), testing::PrintToStringParamName{});

}  // namespace
}  // namespace millpond::gpu
