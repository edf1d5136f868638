// No call but `trim` ruins anyone's capture.

#include "pool/fixture.hpp"

namespace millpond::test {
namespace {

constexpr auto capture_modes = {CU_STREAM_CAPTURE_MODE_GLOBAL, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL,
                                CU_STREAM_CAPTURE_MODE_RELAXED};

class capture_safety : public setting_test {
 protected:
  /// Runs `during` in each kind of capture, on the capturing thread and on another. The capturing
  /// stream is none of the pool's, and the legacy stream has freed a block that is still in use.
  static void in_each_capture(const std::function<void(device_pool&)>& during) {
    sim::set_lag(until_awaited);
    for (const CUstreamCaptureMode mode : capture_modes) {
      for (const int variant : {0, 1, 2, 3}) {
        const bool blocking = variant % 2 == 0;
        const bool own_thread = variant < 2;
        SCOPED_TRACE("mode " + std::to_string(mode) + (blocking ? ", blocking stream" : "") +
                     (own_thread ? "" : ", other thread"));
        device_pool pool = make_pool(backend(), 64 * mib);
        cycle(pool, stream_ref::legacy(), 4 * mib);
        const owned_stream stream = blocking ? make_blocking_stream() : make_stream();
        capture active{stream.get(), mode};
        const auto body = [&] {
          during(pool);
          EXPECT_EQ(capture_mode(), CU_STREAM_CAPTURE_MODE_GLOBAL);
        };
        own_thread ? body() : on_other_thread(body);
        ASSERT_EQ(active.abandon(), CUDA_SUCCESS);
        pool.trim();
      }
    }
  }

  void expect_first_use_to_work(CUstreamCaptureMode mode) {
    in_fresh_process([=] {
      setenv("MILLPOND_CONF",
             backend() == pool_backend::chunks ? "backend:chunks" : "backend:virtual_memory", 1);
      const owned_stream stream = make_stream();
      capture active{stream.get(), mode};
      device_pool pool = default_pool();
      cycle(pool, stream, mib);
      on_other_thread([&] { cycle(pool, make_stream(), 256 * mib); });
      check(cu().graph_launch(instantiate(active.end()).get(), stream.get()));
    });
  }
};

TEST_P(capture_safety, first_use_in_a_process_in_each_mode) {
  for (const CUstreamCaptureMode mode : capture_modes) expect_first_use_to_work(mode);
}

TEST_P(capture_safety, growth_reuse_and_failure_on_other_streams) {
  in_each_capture([](device_pool& pool) {
    cycle(pool, make_stream(), 40 * mib);
    cycle(pool, test_stream{pool, stream_kind::old}, 50 * mib);
    EXPECT_FALSE(fits(pool, make_stream(), 65 * mib));
    EXPECT_GE(overwrite_all(pool, make_stream(), mib), 64 * mib - unfenced_allowance);
  });
}

TEST_P(capture_safety, synchronous_calls) {
  in_each_capture([](device_pool& pool) {
    pool.deallocate_sync(pool.allocate_sync(62 * mib), 62 * mib);
    EXPECT_EQ(pool.usage().live_blocks, 0U);
  });
}

TEST_P(capture_safety, calls_that_name_the_legacy_stream) {
  in_each_capture([](device_pool& pool) {
    const stream_ref legacy = stream_ref::legacy();
    const owned_stream owner = make_stream();
    const block shared = take(pool, owner, mib);
    refused([&] { pool.use_on(shared.pointer, legacy); });
    give_back(pool, owner, shared);
    refused([&] { pool.deallocate(legacy, pool.allocate(legacy, 4 * mib), 4 * mib); });
    refused([&] { pool.declare_stream(legacy).end(); });
  });
}

TEST_P(capture_safety, the_other_members_and_queries) {
  in_each_capture([](device_pool& pool) {
    pool.reserve(32 * mib);
    pool.reset_peak();
    pool.enable_peer_access(device_id{1});
    cycle(pool, test_stream{pool, stream_kind::declared}, mib);
    pool.announce_capture().end();
    EXPECT_GE(pool.usage().held_bytes, 32 * mib);
    EXPECT_EQ(describe_device(device_id{1}).total_bytes, device_bytes);
  });
}

TEST_P(capture_safety, the_birth_and_death_of_another_pool) {
  in_each_capture([](device_pool& pool) {
    {
      device_pool brief = make_pool(backend());
      brief.reserve(64 * mib);
      const test_stream stream{brief, stream_kind::old};
      take(brief, stream, mib);
      cycle(brief, stream, 32 * mib);
    }
    EXPECT_TRUE(fits(pool, make_stream(), 32 * mib));
  });
}

TEST_P(capture_safety, a_synchronous_free_that_cannot_be_fenced_is_still_ordered) {
  sim::set_lag(until_awaited);
  device_pool pool = make_pool(backend(), 64 * mib);
  const block used = take(pool, stream_ref::legacy(), 40 * mib);
  const owned_stream blocking = make_blocking_stream();
  capture active{blocking.get()};
  pool.deallocate_sync(used.pointer, used.bytes);
  overwrite_all(pool, make_stream(), used.bytes);
  EXPECT_EQ(active.abandon(), CUDA_SUCCESS);
  overwrite_all(pool, make_stream(), used.bytes);
  EXPECT_TRUE(fits(pool, stream_ref::legacy(), 64 * mib));
}

TEST_P(capture_safety, a_failure_in_the_capture_waits_for_no_unfenced_work) {
  device_pool pool = make_pool(backend(), 64 * mib);
  const owned_stream busy = make_stream();
  const block kept = take(pool, busy, 40 * mib);
  const yielding_gate gate{busy.get()};
  write(busy, kept);
  const owned_stream stream = make_stream();
  capture active{stream.get()};
  EXPECT_FALSE(fits(pool, stream, 40 * mib));
  EXPECT_FALSE(gate.host_waited());
  EXPECT_TRUE(fits(pool, stream, 8 * mib));
  EXPECT_EQ(active.abandon(), CUDA_SUCCESS);
}

TEST_P(capture_safety, two_threads_capture_their_per_thread_streams_at_once) {
  device_pool pool = make_pool(backend());
  const context_scope scope;
  capture mine{CU_STREAM_PER_THREAD};
  const block first = take(pool, stream_ref::per_thread(), mib);
  give_back(pool, stream_ref::per_thread(), first);
  on_other_thread([&] {
    const context_scope other_scope;
    capture theirs{CU_STREAM_PER_THREAD};
    EXPECT_FALSE(overlap(take(pool, stream_ref::per_thread(), mib), first));
    EXPECT_EQ(theirs.abandon(), CUDA_SUCCESS);
  });
  EXPECT_EQ(mine.abandon(), CUDA_SUCCESS);
}

INSTANTIATE_TEST_SUITE_P(, capture_safety, each_backend(), testing::PrintToStringParamName{});

}  // namespace
}  // namespace millpond::test
