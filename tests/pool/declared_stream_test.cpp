#include <stdexcept>

#include "pool/fixture.hpp"

namespace millpond::test {
namespace {

using declared_stream = setting_test;

std::uint64_t stream_queries() {
  return sim::call_count("cuStreamGetId") + sim::call_count("cuStreamIsCapturing") +
         sim::call_count("cuStreamGetCaptureInfo");
}

TEST_P(declared_stream, warm_calls_make_no_driver_query) {
  device_pool pool = make_pool(backend());
  const test_stream stream{pool, stream_kind::declared};
  cycle(pool, stream, 4 * kib, 10);
  const std::uint64_t before = stream_queries();
  cycle(pool, stream, 4 * kib, 1000);
  EXPECT_EQ(stream_queries(), before);
}

TEST_P(declared_stream, other_streams_reach_all_that_it_freed_also_before_the_declaration) {
  sim::set_lag(until_awaited);
  device_pool pool = make_pool(backend(), 64 * mib);
  const test_stream stream{pool, stream_kind::old};
  const declaration declared = pool.declare_stream(stream);
  cycle(pool, stream, 4 * kib, 1000);
  EXPECT_TRUE(fits(pool, make_stream(), 64 * mib));
}

TEST_P(declared_stream, strands_nothing_when_it_ends_and_is_not_touched_after) {
  sim::set_lag(until_awaited);
  device_pool pool = make_pool(backend(), 64 * mib);
  const owned_stream rival = make_stream();
  cycle(pool, test_stream{pool, stream_kind::declared}, 4 * kib, 1000);
  EXPECT_TRUE(fits(pool, rival, 64 * mib));
}

TEST_P(declared_stream, stays_declared_until_the_last_of_two_declarations_ends) {
  device_pool pool = make_pool(backend(), 64 * mib);
  const test_stream stream{pool, stream_kind::declared};
  pool.declare_stream(stream).end();
  cycle(pool, stream, 4 * kib, 1000);
  EXPECT_TRUE(fits(pool, make_stream(), 64 * mib));
}

TEST_P(declared_stream, a_declaration_holds_for_its_own_pool_only) {
  sim::set_lag(until_awaited);
  device_pool declaring = make_pool(backend());
  device_pool other = make_pool(backend(), 64 * mib);
  const owned_stream rival = make_stream();
  for (int round = 0; round < 2; ++round) {
    const test_stream stream{declaring, stream_kind::declared};
    cycle(declaring, stream, mib);
    cycle(other, stream, mib);
  }
  EXPECT_TRUE(fits(other, rival, 64 * mib));
}

TEST_P(declared_stream, the_per_thread_stream_and_a_capturing_stream_are_refused) {
  device_pool pool = make_pool(backend());
  const owned_stream stream = make_stream();
  capture active{stream.get()};
  EXPECT_THROW(pool.declare_stream(stream_ref::per_thread()).end(), std::invalid_argument);
  EXPECT_THROW(pool.declare_stream(stream).end(), std::invalid_argument);
  EXPECT_EQ(active.abandon(), CUDA_SUCCESS);
}

TEST_P(declared_stream, a_declaration_does_not_keep_the_pool_alive) {
  const owned_stream stream = make_stream();
  std::optional<device_pool> pool = make_pool(backend());
  const declaration declared = pool->declare_stream(stream);
  const declaration announced = pool->announce_capture();
  cycle(*pool, stream, mib);
  pool.reset();
  drain_devices();
  EXPECT_EQ(sim::memory().held_bytes, 0U);
}

TEST_P(declared_stream, may_capture_until_the_last_announcement_ends) {
  device_pool pool = make_pool(backend(), 64 * mib);
  const test_stream stream{pool, stream_kind::declared};
  cycle(pool, stream, mib);
  declaration first = pool.announce_capture();
  declaration second = pool.announce_capture();
  first.end();
  capture active{stream.get()};
  cycle(pool, stream, mib);
  const owned_graph graph = active.end();
  second.end();
  EXPECT_GE(pool.usage().graph_bytes, mib);

  cycle(pool, stream, 4 * kib, 10);
  const std::uint64_t before = stream_queries();
  cycle(pool, stream, 4 * kib, 10);
  EXPECT_EQ(stream_queries(), before);
}

TEST_P(declared_stream, one_declared_under_an_announcement_may_join_the_capture) {
  device_pool pool = make_pool(backend(), 64 * mib);
  const owned_stream origin = make_stream();
  const declaration announced = pool.announce_capture();
  const test_stream branch{pool, stream_kind::declared};
  cycle(pool, branch, mib);
  capture active{origin.get()};
  wait_for_stream(branch.get(), origin.get());
  cycle(pool, branch, mib);
  EXPECT_FALSE(fits(pool, make_stream(), 64 * mib));
  wait_for_stream(origin.get(), branch.get());
  const owned_graph graph = active.end();
  EXPECT_GE(pool.usage().graph_bytes, mib);
}

// The legacy stream never joins a capture, so its owner has nothing to announce.
TEST_P(declared_stream, a_declared_legacy_stream_is_not_fenced_while_a_blocking_stream_captures) {
  sim::set_lag(until_awaited);
  device_pool pool = make_pool(backend(), 64 * mib);
  declaration declared = pool.declare_stream(stream_ref::legacy());
  cycle(pool, stream_ref::legacy(), mib);
  const owned_stream blocking = make_blocking_stream();
  capture active{blocking.get()};
  EXPECT_GE(overwrite_all(pool, make_stream(), mib), 48 * mib);
  pool.announce_capture().end();
  declared.end();
  EXPECT_EQ(active.abandon(), CUDA_SUCCESS);
}

INSTANTIATE_TEST_SUITE_P(, declared_stream, each_backend(), testing::PrintToStringParamName{});

}  // namespace
}  // namespace millpond::test
