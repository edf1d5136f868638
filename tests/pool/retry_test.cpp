// A call looks again where another thread, or the driver, has got in its way.

#include "pool/fixture.hpp"

namespace millpond::test {
namespace {

using retries = pool_test;

/// Long enough for a thread to reach a wait that no driver call gives away.
constexpr std::chrono::milliseconds head_start{100};

/// Runs `meanwhile` on another thread during the request, when the first chunk goes back.
bool fits_despite(device_pool& pool, stream_ref stream, std::size_t bytes,
                  const std::function<void()>& meanwhile) {
  std::atomic<bool> done{false};
  sim::set_hook([&](std::string_view call) {
    if (call == "cuMemFree" && !done.exchange(true)) on_other_thread(meanwhile);
    return 0;
  });
  const bool found = fits(pool, stream, bytes);
  sim::set_hook({});
  return found && done;
}

TEST_F(retries, a_block_that_is_freed_while_a_chunk_goes_back_is_not_missed) {
  const stream_ref mine = stream_ref::per_thread();
  for (const bool shared : {false, true}) {
    device_pool pool = make_pool(pool_backend::chunks, 13 * mib);
    const owned_stream other = make_stream();
    // It pins a chunk, so that the limit has room for the live bytes but not for a second block.
    take(pool, other, 256);
    const block used = take(pool, other, 6 * mib);
    if (shared) pool.use_on(used.pointer, mine);
    pool.reserve(10 * mib);
    EXPECT_TRUE(fits_despite(pool, mine, used.bytes, [&] { give_back(pool, other, used); }))
        << (shared ? "with use_on" : "without use_on");
  }
}

TEST_F(retries, a_fence_that_passes_while_one_chunk_replaces_another_is_not_missed) {
  sim::set_lag(until_awaited);
  device_pool pool = make_pool(pool_backend::chunks, 120 * mib);
  cycle(pool, make_stream(), 60 * mib);
  pool.reserve(80 * mib);
  EXPECT_TRUE(fits_despite(pool, make_stream(), 80 * mib, [&] {
    pool.reserve(100 * mib);
    synchronize();
    EXPECT_EQ(pool.usage().pending_bytes, 0U);
  }));
}

TEST_F(retries, a_request_waits_for_the_chunk_that_another_thread_is_giving_back) {
  device_pool pool = make_pool(pool_backend::chunks, 64 * mib);
  pool.reserve(40 * mib);
  paused_call pause{"cuMemFree"};
  auto trimming = std::async(std::launch::async, [&] { pool.trim(); });
  EXPECT_TRUE(eventually([&] { return pause.reached(); }));
  auto asking = std::async(std::launch::async, [&] { return fits(pool, {}, 40 * mib); });
  EXPECT_TRUE(eventually([&] { return sim::call_count("cuMemGetInfo") > 1; }));
  asking.wait_for(head_start);
  pause.resume();
  trimming.get();
  EXPECT_TRUE(asking.get());
}

TEST_F(retries, a_synchronous_request_gets_a_block_of_two_streams_after_waiting_for_both) {
  sim::set_lag(until_awaited);
  device_pool pool = make_pool(pool_backend::virtual_memory, 64 * mib);
  const owned_stream owner = make_stream();
  const owned_stream second = make_stream();
  const block shared = take(pool, owner, 40 * mib);
  pool.use_on(shared.pointer, second);
  give_back(pool, owner, shared);
  const block taken{pool.allocate_sync(shared.bytes), shared.bytes};
  EXPECT_TRUE(overlap(taken, shared));
  give_back(pool, make_stream(), taken);
}

TEST_F(retries, a_process_that_is_short_of_addresses_gets_a_smaller_reservation) {
  device_pool pool = make_pool(pool_backend::virtual_memory);
  // Only an attempt that directly follows a refused one is modest enough.
  bool just_refused = false;
  sim::set_hook([&](std::string_view call) {
    if (call.starts_with("cuGetError")) return CUDA_SUCCESS;
    just_refused = call == "cuMemAddressReserve" && !just_refused;
    return just_refused ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS;
  });
  EXPECT_TRUE(fits(pool, {}, 64 * mib));
  sim::set_hook({});
}

TEST_F(retries, a_call_gets_a_new_lane_if_a_trim_takes_the_one_that_it_waits_for) {
  const owned_stream created = make_stream();
  for (const stream_ref stream : {stream_ref{created}, stream_ref::legacy()}) {
    device_pool pool = make_pool(pool_backend::virtual_memory, gib);
    cycle(pool, stream, 256);
    take(pool, stream, 256);
    pool.reserve(8 * mib);
    // The first trim step is enough, so the only query is the one made under the lane's lock.
    paused_call pause{"cuEventQuery"};
    auto trimming = std::async(std::launch::async, [&] { pool.trim(4 * mib); });
    EXPECT_TRUE(eventually([&] { return pause.reached(); }));
    auto taking = std::async(std::launch::async, [&] { take(pool, stream, 256); });
    EXPECT_TRUE(taking.wait_for(head_start) == std::future_status::timeout);
    pause.resume();
    trimming.get();
    taking.get();
    EXPECT_EQ(pool.usage().live_blocks, 2U);
  }
}

TEST_F(retries, a_first_call_gets_a_second_lane_if_the_error_handler_trims_its_first_away) {
  device_pool pool = make_pool(pool_backend::virtual_memory);
  const owned_stream stream = make_stream();
  pool.reserve(8 * mib);
  int trims = 0;
  error_handler before = set_error_handler([&](const error_report& /*report*/) {
    pool.trim();
    ++trims;
  });
  // This thread is left in the wrong capture mode.
  on_other_thread([&] {
    sim::inject_fault("cuThreadExchangeStreamCaptureMode", CUDA_ERROR_UNKNOWN, 2);
    take(pool, stream, 256);
  });
  set_error_handler(std::move(before));
  EXPECT_EQ(trims, 1);
  EXPECT_EQ(pool.usage().live_blocks, 1U);
}

TEST_F(retries, the_lane_of_an_idle_stream_does_not_pass_on_with_unfenced_blocks) {
  device_pool pool = make_pool(pool_backend::virtual_memory);
  const test_stream idle{pool, stream_kind::old};
  sim::set_stream_lag(idle.get(), until_awaited);
  cycle(pool, idle, 256);
  for (int i = 0; i < 200; ++i) cycle(pool, make_stream(), 256);
  EXPECT_EQ(violation_text(), "");
  EXPECT_EQ(pool.usage().unfenced_bytes, 256U);
}

}  // namespace
}  // namespace millpond::test
