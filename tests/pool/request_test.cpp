// Sizes and alignments.

#include <algorithm>
#include <stdexcept>
#include <tuple>

#include "pool/fixture.hpp"

namespace millpond::test {
namespace {

using request = setting_test;

TEST_P(request, every_size_gets_its_alignment_and_bytes_of_its_own) {
  device_pool pool = make_pool(backend());
  const owned_stream stream = make_stream();
  // The second round finds the blocks of the first in the caches.
  for (int round = 0; round < 2; ++round) {
    std::vector<std::pair<block, std::size_t>> taken;
    for (std::size_t alignment = 1; alignment <= 64 * mib; alignment *= 2) {
      for (const std::size_t bytes : std::initializer_list<std::size_t>{1, 32, 255, 257, mib}) {
        const block next{pool.allocate(stream, bytes, alignment), bytes};
        write(stream, next);
        ASSERT_EQ(as_address(next.pointer) % std::max(alignment, default_alignment), 0U);
        for (const auto& earlier : taken) ASSERT_FALSE(overlap(next, earlier.first));
        taken.emplace_back(next, alignment);
      }
    }
    for (const auto& [used, alignment] : taken) {
      pool.deallocate(stream, used.pointer, used.bytes, alignment);
    }
  }
  pool.trim();
  EXPECT_EQ(sim::memory().held_bytes, 0U);
}

TEST_P(request, a_synchronous_one_gets_its_alignment) {
  device_pool pool = make_pool(backend());
  for (std::size_t alignment = 256; alignment <= 8 * mib; alignment *= 8) {
    EXPECT_EQ(as_address(pool.allocate_sync(300, alignment)) % alignment, 0U);
  }
}

TEST_P(request, an_alignment_that_is_no_power_of_two_is_refused) {
  device_pool pool = make_pool(backend());
  for (const std::size_t alignment : std::initializer_list<std::size_t>{0, 3, 384, SIZE_MAX}) {
    EXPECT_THROW(std::ignore = pool.allocate(stream_ref{}, 1, alignment), std::invalid_argument);
    EXPECT_THROW(std::ignore = pool.allocate_sync(1, alignment), std::invalid_argument);
  }
  EXPECT_EQ(sim::memory().held_bytes, 0U);
}

TEST_P(request, a_huge_alignment_is_met_or_throws) {
  device_pool pool = make_pool(backend());
  for (const int shift : {30, 40, 50, 63}) {
    const std::size_t alignment = std::size_t{1} << shift;
    thrown<std::exception>([&] {
      const block aligned{pool.allocate(stream_ref{}, mib, alignment), mib};
      EXPECT_EQ(as_address(aligned.pointer) % alignment, 0U);
      write({}, aligned);
      pool.deallocate(stream_ref{}, aligned.pointer, mib, alignment);
    });
    EXPECT_EQ(pool.usage().live_blocks, 0U);
  }
}

TEST_P(request, zero_bytes_give_null_and_hold_nothing) {
  device_pool pool = make_pool(backend(), 0);
  EXPECT_TRUE(pool.allocate(stream_ref{}, 0) == nullptr);
  EXPECT_TRUE(pool.allocate_sync(0, 4 * mib) == nullptr);
  EXPECT_EQ(pool.usage().live_blocks, 0U);
  pool.deallocate(stream_ref{}, nullptr, 0);
  pool.deallocate_sync(nullptr, 0);
  pool.use_on(nullptr, {});
  EXPECT_EQ(pool.usage().live_blocks, 0U);
}

TEST_P(request, huge_sizes_do_not_wrap) {
  device_pool pool = make_pool(backend());
  const block kept = take(pool, {}, 256);
  cycle(pool, {}, 256);
  for (const std::size_t bytes : {SIZE_MAX, SIZE_MAX - 3, SIZE_MAX - 255, SIZE_MAX - 2 * mib,
                                  SIZE_MAX / 2 + 1, mib * gib + 256, 1024 * gib + 256}) {
    EXPECT_EQ(refusal(pool, {}, bytes).figures().requested_bytes, bytes);
    EXPECT_THROW(std::ignore = pool.allocate_sync(bytes, 4 * mib), out_of_memory);
    EXPECT_THROW(pool.reserve(bytes), out_of_memory);
  }
  EXPECT_EQ(pool.usage().live_bytes, 256U);
  give_back(pool, {}, kept);
}

TEST_P(request, a_cached_block_is_not_given_out_for_a_larger_one) {
  device_pool pool = make_pool(backend());
  const test_stream stream{pool, stream_kind::old};
  for (std::size_t bytes = 200; bytes < 5 * gib; bytes += bytes / 3) {
    const block freed = take(pool, stream, bytes);
    const block neighbour = take(pool, stream, bytes);
    give_back(pool, stream, freed);
    const block larger = take(pool, stream, bytes + std::max<std::size_t>(bytes / 50, 100));
    EXPECT_FALSE(overlap(larger, neighbour)) << bytes;
    give_back(pool, stream, {larger, neighbour});
  }
}

TEST_P(request, the_older_spelling_of_the_interface_orders_blocks_too) {
  sim::set_lag(until_awaited);
  device_pool pool = make_pool(backend(), 64 * mib);
  const owned_stream stream = make_stream();
  const block first{pool.allocate_async(40 * mib, 4 * kib, stream), 40 * mib};
  write(stream, first);
  pool.deallocate_async(first.pointer, first.bytes, 4 * kib, stream);
  const block second{pool.allocate(40 * mib), 40 * mib};
  write({}, second);
  pool.deallocate(second.pointer, second.bytes);
  EXPECT_TRUE(fits(pool, stream, 64 * mib));
}

INSTANTIATE_TEST_SUITE_P(, request, each_backend(), testing::PrintToStringParamName{});

}  // namespace
}  // namespace millpond::test
