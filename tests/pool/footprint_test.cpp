// What a pool holds: reserve, trim and the usage figures.

#include <random>

#include "pool/fixture.hpp"

namespace millpond::test {
namespace {

std::uint64_t pages_from_driver() {
  return sim::call_count("cuMemCreate") + sim::call_count("cuMemAlloc");
}

using footprint = setting_test;

TEST_P(footprint, a_tiny_block_pins_no_large_one_through_a_trim) {
  device_pool pool = make_pool(backend());
  const test_stream stream{pool, kind()};
  cycle(pool, stream, gib);
  const block tiny = take(pool, stream, 512);
  const std::size_t before = pool.usage().held_bytes;
  const std::size_t released = pool.trim();
  EXPECT_LE(sim::memory().held_bytes, 8 * mib);
  EXPECT_EQ(released, before - sim::memory().held_bytes);
  EXPECT_EQ(pool.trim(), 0U);
  give_back(pool, stream, tiny);
}

TEST_P(footprint, a_steady_loop_does_not_regrow) {
  device_pool pool = make_pool(backend());
  const test_stream stream{pool, kind()};
  const auto memory_calls = [] {
    return pages_from_driver() + sim::call_count("cuMemMap") + sim::call_count("cuMemRelease") +
           sim::call_count("cuMemFree");
  };
  std::uint64_t after_warm_up = 0;
  for (int round = 0; round < 1000; ++round) {
    if (round == 2) after_warm_up = memory_calls();
    give_back(pool, stream, take_many(pool, stream, 2, 1032));
    check(cu().stream_synchronize(stream.get()));
  }
  EXPECT_EQ(memory_calls(), after_warm_up);
}

TEST_P(footprint, a_steady_loop_of_large_blocks_moves_no_page_from_its_fourth_round_on) {
  for (unsigned seed = 1; seed <= 4; ++seed) {
    device_pool pool = make_pool(backend());
    const test_stream stream{pool, kind()};
    const auto run_round = [&] {
      std::mt19937 random{seed};
      std::vector<block> live(24);
      for (int step = 0; step < 200; ++step) {
        block& slot = live[random() % live.size()];
        pool.deallocate(stream, slot.pointer, slot.bytes);
        slot = take(pool, stream, mib + random() % (128 * mib));
      }
      for (const block each : live) pool.deallocate(stream, each.pointer, each.bytes);
      return pool.usage().pages_moved;
    };
    std::uint64_t moved = 0;
    for (int round = 1; round <= 3; ++round) moved = run_round();
    EXPECT_EQ(moved != 0, backend() == pool_backend::virtual_memory);
    for (int round = 4; round <= 8; ++round) {
      ASSERT_EQ(run_round(), moved) << "seed " << seed << ", round " << round;
    }
  }
}

TEST_P(footprint, a_producer_and_a_consumer_do_not_grow_the_pool_without_end) {
  sim::set_lag(4);
  device_pool pool = make_pool(backend());
  const test_stream producer{pool, kind()};
  const test_stream consumer{pool, kind()};
  for (int round = 0; round < 2000; ++round) {
    const block passed = take(pool, producer, mib);
    sim::order_after(consumer.get(), producer.get());
    give_back(pool, consumer, passed);
  }
  EXPECT_LE(pool.usage().peak_held_bytes, 128 * mib);
}

TEST_P(footprint, freed_bytes_count_as_pending_or_unfenced_while_their_work_runs) {
  device_pool pool = make_pool(backend());
  const test_stream stream{pool, kind()};
  const block used = take(pool, stream, mib);
  yielding_gate gate{stream.get()};
  give_back(pool, stream, used);
  const pool_usage busy = pool.usage();
  EXPECT_FALSE(gate.host_waited());
  EXPECT_GE(busy.pending_bytes + busy.unfenced_bytes, mib);
  EXPECT_LE(busy.pending_bytes + busy.unfenced_bytes, busy.held_bytes);
  gate.open();
  synchronize();
  EXPECT_EQ(pool.usage().pending_bytes, 0U);
  pool.trim();
  EXPECT_EQ(pool.usage().unfenced_bytes, 0U);
}

INSTANTIATE_TEST_SUITE_P(, footprint, each_backend_and_stream_kind(),
                         testing::PrintToStringParamName{});

using holdings = setting_test;

TEST_P(holdings, synchronous_pairs_behind_a_lagging_legacy_stream_do_not_grow_the_pool_for_ever) {
  sim::set_lag(8);
  for (const std::size_t bytes : {256 * kib, 4 * mib}) {
    device_pool pool = make_pool(backend());
    std::size_t settled = 0;
    for (int round = 0; round < 2000; ++round) {
      if (round == 500) settled = pool.usage().peak_held_bytes;
      const block used{pool.allocate_sync(bytes), bytes};
      write(stream_ref::legacy(), used);
      pool.deallocate_sync(used.pointer, bytes);
    }
    EXPECT_EQ(pool.usage().peak_held_bytes, settled) << bytes;
    // Eight blocks are in flight.
    EXPECT_LE(settled, 40 * bytes + 48 * mib) << bytes;
  }
}

TEST_P(holdings, a_new_pool_takes_no_memory) {
  device_pool pool = make_pool(backend(), gib);
  EXPECT_EQ(sim::memory().held_bytes, 0U);
  EXPECT_EQ(pool.usage().peak_held_bytes, 0U);
  EXPECT_EQ(pool.trim(), 0U);
}

TEST_P(holdings, usage_agrees_with_the_requests_and_with_the_driver) {
  device_pool pool = make_pool(backend());
  const owned_stream stream = make_stream();
  const block kept = take(pool, stream, 1001);
  take(pool, stream, 5 * mib + 3);
  cycle(pool, stream, 100 * mib);
  cycle(pool, stream, 77);
  pool.trim();
  const pool_usage usage = pool.usage();
  EXPECT_EQ(usage.live_blocks, 2U);
  EXPECT_EQ(usage.live_bytes, 5 * mib + 1004);
  EXPECT_EQ(usage.held_bytes, sim::memory().held_bytes);
  EXPECT_EQ(usage.peak_held_bytes, sim::memory().peak_held_bytes);
  EXPECT_EQ(usage.pages_created, pages_from_driver());
  EXPECT_EQ(usage.fences_recorded, sim::call_count("cuEventRecord"));
  EXPECT_LE(usage.largest_free_bytes, usage.held_bytes - usage.live_bytes);

  // The next block may be this one again, with another requested size.
  give_back(pool, stream, kept);
  take(pool, stream, 1000);
  EXPECT_EQ(pool.usage().live_bytes, 5 * mib + 1003);
}

TEST_P(holdings, reset_peak_starts_again_from_what_is_held) {
  device_pool pool = make_pool(backend());
  const owned_stream stream = make_stream();
  take(pool, stream, 8 * mib);
  cycle(pool, stream, 256 * mib);
  pool.trim();
  EXPECT_GE(pool.usage().peak_held_bytes, 264 * mib);
  pool.reset_peak();
  sim::reset_peak();
  EXPECT_EQ(pool.usage().peak_held_bytes, sim::memory().held_bytes);
  cycle(pool, stream, 64 * mib);
  pool.trim();
  EXPECT_EQ(pool.usage().peak_held_bytes, sim::memory().peak_held_bytes);
}

TEST_P(holdings, reserved_memory_serves_later_requests) {
  device_pool pool = make_pool(backend());
  pool.reserve(256 * mib);
  const std::size_t held = sim::memory().held_bytes;
  EXPECT_GE(held, 256 * mib);
  EXPECT_LE(held, 288 * mib);
  const std::uint64_t pages = pages_from_driver();
  pool.reserve(256 * mib);
  pool.reserve(0);
  take_many(pool, make_stream(), 7, 32 * mib);
  EXPECT_EQ(pages_from_driver(), pages);
  EXPECT_EQ(pool.usage().held_bytes, held);
}

TEST_P(holdings, reserve_counts_what_is_held_and_stops_at_the_limit) {
  device_pool pool = make_pool(backend(), 64 * mib);
  take(pool, make_stream(), 40 * mib);
  EXPECT_THROW(pool.reserve(64 * mib + 1), out_of_memory);
  EXPECT_THROW(pool.reserve(SIZE_MAX), out_of_memory);
  pool.reserve(64 * mib);
  EXPECT_EQ(sim::memory().peak_held_bytes, 64 * mib);
}

TEST_P(holdings, trim_stops_at_what_it_is_asked_to_keep) {
  device_pool pool = make_pool(backend());
  const owned_stream stream = make_stream();
  give_back(pool, stream, take_many(pool, stream, 16, 32 * mib));
  const std::size_t before = pool.usage().held_bytes;
  EXPECT_EQ(pool.trim(before), 0U);
  const std::size_t released = pool.trim(256 * mib);
  EXPECT_EQ(released, before - sim::memory().held_bytes);
  EXPECT_LE(sim::memory().held_bytes, 256 * mib);
  EXPECT_GE(sim::memory().held_bytes, 128 * mib);
  EXPECT_TRUE(fits(pool, stream, gib));
}

TEST_P(holdings, an_old_stream_records_few_events) {
  device_pool pool = make_pool(backend());
  const test_stream stream{pool, stream_kind::old};
  const std::uint64_t before = sim::call_count("cuEventRecord");
  cycle(pool, stream, 4 * kib, 10'000);
  EXPECT_LT(sim::call_count("cuEventRecord") - before, 100U);
}

INSTANTIATE_TEST_SUITE_P(, holdings, each_backend(), testing::PrintToStringParamName{});

}  // namespace
}  // namespace millpond::test
