// A request fails only after the pool has taken back what is idle, and the error says why.

#include <new>
#include <tuple>
#include <type_traits>

#include "pool/fixture.hpp"

namespace millpond::test {
namespace {

static_assert(std::is_base_of_v<std::bad_alloc, out_of_memory>);
static_assert(!std::is_base_of_v<cuda_error, out_of_memory>);

using idle_memory = setting_test;

TEST_P(idle_memory, two_streams_do_not_fragment_a_pool) {
  sim::set_lag(until_awaited);
  device_pool pool = make_pool(backend(), 256 * mib);
  const test_stream even{pool, kind()};
  const test_stream odd{pool, kind()};
  const std::vector<block> blocks = take_many(pool, even, 256 - allowance(1) / mib, mib);
  sim::order_after(odd.get(), even.get());
  for (std::size_t i = 0; i < blocks.size(); ++i)
    give_back(pool, i % 2 == 0 ? even : odd, blocks[i]);
  // An unfenced block keeps its whole chunk, whatever size that has.
  if (backend() == pool_backend::chunks && kind() == stream_kind::old) {
    EXPECT_GE(overwrite_all(pool, make_stream(), mib), 256 * mib - allowance(2));
  } else {
    EXPECT_TRUE(fits(pool, make_stream(), 256 * mib - allowance(2)));
  }
}

TEST_P(idle_memory, is_taken_back_before_the_limit_refuses) {
  sim::set_lag(until_awaited);
  device_pool pool = make_pool(backend(), gib);
  const test_stream stream{pool, kind()};
  cycle(pool, stream, 512 * mib);
  EXPECT_TRUE(fits(pool, stream, 768 * mib));
  EXPECT_TRUE(fits(pool, make_stream(), 900 * mib));
  EXPECT_LE(sim::memory().peak_held_bytes, gib);
}

TEST_P(idle_memory, is_taken_back_before_the_device_refuses) {
  sim::set_lag(until_awaited);
  leave_on_device(gib);
  device_pool pool = make_pool(backend());
  const test_stream stream{pool, kind()};
  cycle(pool, stream, 512 * mib);
  EXPECT_TRUE(fits(pool, stream, 768 * mib));
  EXPECT_TRUE(fits(pool, make_stream(), gib - allowance(1)));
}

TEST_P(idle_memory, a_stream_can_have_all_that_it_has_cached) {
  sim::set_lag(until_awaited);
  device_pool pool = make_pool(backend(), 64 * mib);
  const test_stream stream{pool, kind()};
  for (std::size_t bytes = 256; bytes <= 4 * mib; bytes *= 2) {
    give_back(pool, stream, take_many(pool, stream, 4, bytes));
  }
  EXPECT_TRUE(fits(pool, stream, 64 * mib));
}

TEST_P(idle_memory, is_taken_from_the_caches_of_a_sleeping_thread) {
  device_pool pool = make_pool(backend(), 64 * mib);
  const test_stream stream{pool, kind()};
  for (std::size_t bytes = 256; bytes <= 4 * mib; bytes *= 2) cycle(pool, stream, bytes);
  on_other_thread(
      [&] { EXPECT_GE(overwrite_all(pool, make_stream(), 64 * mib), 64 * mib - allowance(1)); });
}

TEST_P(idle_memory, what_a_stream_keeps_out_of_reach_is_little_and_counted) {
  sim::set_lag(until_awaited);
  device_pool pool = make_pool(backend(), 512 * mib);
  const test_stream stream{pool, kind()};
  give_back(pool, stream, take_many(pool, stream, 200, 512 * kib));
  const owned_stream rival = make_stream();
  try {
    cycle(pool, rival, 512 * mib);
  } catch (const out_of_memory& error) {
    EXPECT_GT(error.figures().unfenced_bytes, 0U);
    EXPECT_LE(error.figures().unfenced_bytes, allowance(1));
  }
  pool.trim();
  EXPECT_TRUE(fits(pool, rival, 512 * mib));
}

INSTANTIATE_TEST_SUITE_P(, idle_memory, each_backend_and_stream_kind(),
                         testing::PrintToStringParamName{});

class holes : public setting_test {
 protected:
  /// One random sequence of requests, dealt out to the streams.
  static bool trace_fits(std::size_t limit, std::size_t stream_count) {
    device_pool pool = make_pool(backend(), limit);
    std::vector<std::optional<test_stream>> streams(stream_count);
    for (auto& stream : streams) stream.emplace(pool, kind());
    std::vector<block> slots(32);
    std::uint32_t random = 1;
    const auto next = [&] { return (random = random * 1664525 + 1013904223) >> 8; };
    for (int step = 0; step < 600; ++step) {
      const std::size_t slot = next() % slots.size();
      const test_stream& stream = *streams[slot % stream_count];
      pool.deallocate(stream, slots[slot].pointer, slots[slot].bytes);
      const std::optional<block> taken = try_take(pool, stream, (1 + next() % 128) * 256 * kib);
      if (!taken) return false;
      slots[slot] = *taken;
    }
    return true;
  }
};

TEST_P(holes, many_streams_need_about_the_limit_that_one_does) {
  sim::set_lag(20);
  std::size_t limit = 512 * mib;
  while (!trace_fits(limit, 1)) {
    limit += 32 * mib;
    ASSERT_LT(limit, gib);
  }
  for (const std::size_t streams : {2U, 8U}) {
    EXPECT_TRUE(trace_fits(limit + limit / 20 + allowance(streams), streams)) << streams;
  }
}

TEST_P(holes, small_survivors_do_not_keep_the_large_blocks_between_them) {
  sim::set_lag(until_awaited);
  device_pool pool = make_pool(backend(), 2 * gib);
  const test_stream stream{pool, kind()};
  std::vector<block> kept;
  std::vector<block> large;
  for (int i = 0; i < 64; ++i) {
    kept.push_back(take(pool, stream, 64 * kib));
    large.push_back(take(pool, stream, 30 * mib));
  }
  give_back(pool, stream, large);
  EXPECT_TRUE(fits(pool, make_stream(), 1536 * mib));
  give_back(pool, stream, kept);
}

TEST_P(holes, join_into_one_block_with_no_host_wait_and_no_change_to_live_blocks) {
  device_pool pool = make_pool(backend(), 512 * mib);
  const test_stream stream{pool, kind()};
  const std::vector<block> blocks = take_many(pool, stream, 15, 32 * mib);
  const std::uint64_t page = sim::resolve(blocks[1].pointer, 1).at(0).page;
  yielding_gate gate{stream.get()};
  for (std::size_t i = 0; i < blocks.size(); i += 2) give_back(pool, stream, blocks[i]);

  const owned_stream rival = make_stream();
  const block joined = take(pool, rival, 224 * mib);
  EXPECT_FALSE(gate.host_waited());
  EXPECT_GT(pool.usage().pages_moved, 0U);
  EXPECT_EQ(sim::resolve(blocks[1].pointer, 1).at(0).page, page);
  for (std::size_t i = 1; i < blocks.size(); i += 2) {
    EXPECT_FALSE(overlap(joined, blocks[i]));
    give_back(pool, stream, blocks[i]);
  }
  give_back(pool, rival, joined);
}

INSTANTIATE_TEST_SUITE_P(, holes, each_stream_kind_over_virtual_memory(),
                         testing::PrintToStringParamName{});

using exhaustion = setting_test;

TEST_P(exhaustion, short_lived_streams_strand_no_memory_and_no_events) {
  for (const std::uint64_t lag : {0U, 50U}) {
    sim::set_lag(lag);
    device_pool pool = make_pool(backend(), 64 * mib);
    for (int round = 0; round < 10'000; ++round) cycle(pool, make_stream(), 16 * mib);
    EXPECT_LT(sim::live_objects().events, 1000U);
    EXPECT_TRUE(fits(pool, make_stream(), 64 * mib));
  }
}

TEST_P(exhaustion, a_fence_that_passes_while_a_chunk_goes_back_is_not_missed) {
  const owned_stream first = make_stream();
  const owned_stream second = make_stream();
  sim::set_stream_lag(second.get(), until_awaited);
  device_pool pool = make_pool(backend(), 100 * mib);
  const block idle = take(pool, first, 20 * mib);
  const block pending = take(pool, second, 60 * mib);
  give_back(pool, first, idle);
  give_back(pool, second, pending);
  std::atomic<bool> done{false};
  sim::set_hook([&](std::string_view call) {
    if (call == "cuMemFree" && !done.exchange(true)) {
      on_other_thread([&] {
        synchronize();
        EXPECT_EQ(pool.usage().pending_bytes, 0U);
      });
    }
    return 0;
  });
  EXPECT_TRUE(fits(pool, first, 80 * mib));
  sim::set_hook({});
}

TEST_P(exhaustion, a_full_device_takes_idle_memory_from_the_other_pools_on_it) {
  sim::set_lag(until_awaited);
  leave_on_device(gib);
  const owned_stream stream = make_stream();
  device_pool elsewhere = make_pool(backend(), {}, device_id{1});
  elsewhere.reserve(64 * mib);
  device_pool pools[]{make_pool(backend()), make_pool(pool_backend::virtual_memory),
                      make_pool(pool_backend::chunks)};
  const block kept = take(pools[0], stream, 64 * mib);
  for (int round = 0; round < 2; ++round) {
    for (device_pool& pool : pools) EXPECT_TRUE(fits(pool, make_stream(), 800 * mib));
  }
  EXPECT_FALSE(fits(pools[1], stream, gib));
  EXPECT_GE(elsewhere.usage().held_bytes, 64 * mib);
  give_back(pools[0], stream, kept);
}

TEST_P(exhaustion, a_pool_at_its_own_limit_leaves_the_others_alone) {
  device_pool other = make_pool(backend());
  other.reserve(64 * mib);
  device_pool pool = make_pool(backend(), 16 * mib);
  const block kept = take(pool, {}, 12 * mib);
  EXPECT_FALSE(fits(pool, {}, 12 * mib));
  EXPECT_GE(other.usage().held_bytes, 64 * mib);
  give_back(pool, {}, kept);
}

TEST_P(exhaustion, a_failure_changes_nothing_and_repeats) {
  device_pool pool = make_pool(backend(), 64 * mib);
  const owned_stream stream = make_stream();
  const block kept = take(pool, stream, 40 * mib);
  for (const std::size_t bytes : {40 * mib, 40 * mib, mib * gib}) {
    EXPECT_FALSE(fits(pool, stream, bytes));
    EXPECT_THROW(std::ignore = pool.allocate_sync(bytes), out_of_memory);
    EXPECT_EQ(pool.usage().live_blocks, 1U);
    EXPECT_EQ(pool.usage().live_bytes, kept.bytes);
  }
  EXPECT_TRUE(fits(pool, stream, 8 * mib));
  give_back(pool, stream, kept);
}

TEST_P(exhaustion, a_request_that_the_device_refuses_leaves_it_no_fuller) {
  leave_on_device(256 * mib);
  device_pool pool = make_pool(backend());
  EXPECT_FALSE(fits(pool, make_stream(), gib));
  EXPECT_EQ(sim::memory().held_bytes, 0U);
}

TEST_P(exhaustion, the_error_at_the_limit_has_the_figures) {
  device_pool pool = make_pool(backend(), 64 * mib, device_id{1});
  const owned_stream stream = make_stream(primary_context(1));
  take(pool, stream, 40 * mib + 1);
  const out_of_memory error = refusal(pool, stream, 30 * mib);
  const out_of_memory_figures& figures = error.figures();
  EXPECT_EQ(error.reason(), out_of_memory_reason::limit);
  EXPECT_TRUE(figures.device == device_id{1});
  EXPECT_TRUE(figures.limit == 64 * mib);
  EXPECT_EQ(figures.requested_bytes, 30 * mib);
  EXPECT_EQ(figures.live_bytes, 40 * mib + 1);
  EXPECT_EQ(figures.held_bytes, sim::memory(1).held_bytes);
  EXPECT_EQ(figures.device_free_bytes, device_bytes - figures.held_bytes);
  EXPECT_EQ(figures.pending_bytes + figures.unfenced_bytes + figures.graph_bytes, 0U);
  EXPECT_LE(figures.largest_free_bytes, figures.held_bytes - figures.live_bytes);
  for (const std::string& part :
       {std::string{"limit"}, format_size(30 * mib), format_size(64 * mib)}) {
    EXPECT_TRUE(mentions(error.what(), part));
  }
}

TEST_P(exhaustion, the_error_of_a_fragmented_pool_shows_the_largest_hole) {
  device_pool pool = make_pool(backend(), 16 * mib);
  const owned_stream stream = make_stream();
  std::vector<block> blocks;
  while (const auto taken = try_take(pool, stream, 256 * kib)) blocks.push_back(*taken);
  for (const block each : blocks) {
    if (as_address(each.pointer) / (256 * kib) % 2 == 0) give_back(pool, stream, each);
  }
  synchronize();
  const out_of_memory error = refusal(pool, stream, 4 * mib);
  EXPECT_EQ(error.figures().held_bytes - error.figures().live_bytes, 8 * mib);
  EXPECT_EQ(error.figures().largest_free_bytes, 256 * kib);
}

TEST_P(exhaustion, a_full_device_is_not_blamed_on_the_limit) {
  leave_on_device(64 * mib);
  device_pool pool = make_pool(backend(), gib);
  const out_of_memory error = refusal(pool, make_stream(), 128 * mib);
  EXPECT_EQ(error.reason(), out_of_memory_reason::device_full);
  EXPECT_EQ(error.figures().device_free_bytes + error.figures().held_bytes, 64 * mib);
  leave_on_device(gib);
  EXPECT_TRUE(fits(pool, make_stream(), 128 * mib));
}

TEST_P(exhaustion, the_error_quotes_a_driver_that_refused) {
  device_pool pool = make_pool(backend());
  for (const char* call : {"cuMemCreate", "cuMemAlloc"}) {
    sim::inject_fault(call, CUDA_ERROR_OUT_OF_MEMORY, 1, 1000);
  }
  const out_of_memory error = refusal(pool, make_stream(), mib);
  EXPECT_EQ(error.reason(), out_of_memory_reason::device_full);
  EXPECT_NE(error.figures().upstream_message, "");
  EXPECT_TRUE(mentions(error.what(), error.figures().upstream_message));
}

TEST_P(exhaustion, a_fatal_driver_error_is_not_out_of_memory) {
  device_pool pool = make_pool(backend());
  for (const char* call : {"cuMemCreate", "cuMemAlloc"}) {
    sim::inject_fault(call, CUDA_ERROR_ILLEGAL_ADDRESS, 1, 1000);
  }
  try {
    cycle(pool, make_stream(), mib);
    ADD_FAILURE() << "The request was met";
  } catch (const cuda_error& error) {
    EXPECT_EQ(error.code(), int{CUDA_ERROR_ILLEGAL_ADDRESS});
    EXPECT_TRUE(mentions(error.what(), "CUDA_ERROR_ILLEGAL_ADDRESS"));
  }
}

TEST_P(exhaustion, headroom_is_left_for_others) {
  leave_on_device(gib);
  pool_options options;
  options.backend = backend();
  options.headroom = 512 * mib;
  device_pool pool{device_id{0}, options};
  const owned_stream stream = make_stream();
  EXPECT_EQ(refusal(pool, stream, 514 * mib).reason(), out_of_memory_reason::device_full);
  EXPECT_GE(overwrite_all(pool, stream, 7 * mib), 508 * mib);
  EXPECT_THROW(pool.reserve(514 * mib), out_of_memory);
  EXPECT_LE(sim::memory().peak_held_bytes, 512 * mib);
}

TEST_P(exhaustion, a_limit_between_two_pages_is_never_passed) {
  for (const std::size_t limit : {std::size_t{0}, mib, 33 * mib + 1}) {
    device_pool pool = make_pool(backend(), limit);
    EXPECT_GE(overwrite_all(pool, make_stream(), 3 * mib) + 2 * mib, limit);
    EXPECT_LE(pool.usage().peak_held_bytes, limit);
  }
}

INSTANTIATE_TEST_SUITE_P(, exhaustion, each_backend(), testing::PrintToStringParamName{});

}  // namespace
}  // namespace millpond::test
