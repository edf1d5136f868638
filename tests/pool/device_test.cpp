// A pool knows its device, whichever is current, and works with what that device can do.

#include <stdexcept>
#include <tuple>

#include "pool/fixture.hpp"

namespace millpond::test {
namespace {

sim::physical_range page_under(const void* pointer) { return sim::resolve(pointer, 1).at(0); }

using any_device = setting_test;

TEST_P(any_device, every_call_works_under_any_context_and_leaves_it_current) {
  const owned_stream stream = make_stream(primary_context(1));
  const owned_stream other = make_stream(primary_context(1));
  for (CUcontext context : {CUcontext{}, primary_context(0), primary_context(1), new_context(1)}) {
    on_other_thread([&] {
      check(cu().ctx_set_current(context));
      {
        device_pool pool = make_pool(backend(), 64 * mib, device_id{1});
        const declaration declared = make_kind(pool, stream, kind());
        const block used = take(pool, stream, 40 * mib);
        EXPECT_EQ(page_under(used.pointer).device, 1);
        pool.use_on(used.pointer, other);
        give_back(pool, stream, used);
        EXPECT_FALSE(fits(pool, other, 65 * mib));
        pool.deallocate_sync(pool.allocate_sync(42 * mib), 42 * mib);
        pool.trim();
        pool.reserve(8 * mib);
        EXPECT_EQ(pool.usage().held_bytes, sim::memory(1).held_bytes);
        EXPECT_TRUE(current_context() == context);
      }
      EXPECT_TRUE(current_context() == context);
    });
  }
  EXPECT_EQ(sim::memory(0).peak_held_bytes, 0U);
}

TEST_P(any_device, default_stream_handles_mean_those_of_the_pools_device) {
  sim::set_lag(until_awaited);
  for (const stream_ref handle : {stream_ref::legacy(), stream_ref::per_thread()}) {
    for (CUcontext context : {CUcontext{}, primary_context(1), new_context(0)}) {
      check(cu().ctx_set_current(context));
      device_pool pool = make_pool(backend(), 64 * mib);
      const bool declarable = handle == stream_ref::legacy() || kind() != stream_kind::declared;
      const declaration declared = declarable ? make_kind(pool, handle, kind()) : declaration{};
      cycle(pool, make_stream(), 40 * mib);
      cycle(pool, handle, 40 * mib);
      EXPECT_TRUE(fits(pool, make_stream(), 40 * mib));
      EXPECT_TRUE(current_context() == context);
    }
  }
  check(cu().ctx_set_current(nullptr));
}

TEST_P(any_device, a_stream_of_another_device_or_context_is_ordered_or_refused) {
  sim::set_lag(until_awaited);
  for (CUcontext context : {primary_context(1), new_context(0)}) {
    for (const std::size_t bytes : {4 * kib, 40 * mib}) {
      device_pool pool = make_pool(backend(), 64 * mib);
      pool.enable_peer_access(device_id{1});
      const owned_stream home = make_stream();
      const owned_stream foreign = make_stream(context);
      declaration declared;
      refused([&] { declared = make_kind(pool, foreign, kind()); });

      cycle(pool, home, bytes);
      refused([&] { cycle(pool, foreign, bytes); });
      EXPECT_GE(overwrite_all(pool, home, bytes), 60 * mib - allowance(1));

      const block shared = take(pool, home, bytes);
      sim::order_after(foreign.get(), home.get());
      if (!refused([&] { pool.use_on(shared.pointer, foreign); })) read(foreign, shared);
      pool.deallocate(home, shared.pointer, bytes);
      overwrite_all(pool, home, bytes);

      // A free can refuse only through the error handler.
      const block passed = take(pool, home, bytes);
      sim::order_after(foreign.get(), home.get());
      give_back(pool, foreign, passed);
      take_reports();
      overwrite_all(pool, home, bytes);
      pool.trim();
      ASSERT_EQ(violation_text(), "");
      synchronize(context);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, any_device, each_backend_and_stream_kind(),
                         testing::PrintToStringParamName{});

using device_features = setting_test;

TEST_P(device_features, a_peer_reads_blocks_from_before_and_after_growth_moves_and_trim) {
  device_pool pool = make_pool(backend(), 512 * mib);
  const owned_stream stream = make_stream();
  const owned_stream peer = make_stream(primary_context(1));
  std::vector<block> kept{take(pool, stream, 64 * mib)};
  cycle(pool, stream, 32 * mib);
  pool.enable_peer_access(device_id{1});
  pool.enable_peer_access(device_id{1});
  kept.push_back(take(pool, stream, 32 * mib));
  const std::vector<block> row = take_many(pool, stream, 10, 32 * mib);
  for (std::size_t i = 0; i < row.size(); ++i) {
    i % 2 == 0 ? give_back(pool, stream, row[i]) : kept.push_back(row[i]);
  }
  kept.push_back(take(pool, stream, backend() == pool_backend::chunks ? 32 * mib : 160 * mib));
  pool.trim();
  kept.push_back(take(pool, stream, 16 * mib));
  sim::order_after(peer.get(), stream.get());
  for (const block each : kept) read(peer, each);
  EXPECT_EQ(violation_text(), "");
  synchronize(primary_context(1));
}

TEST_P(device_features, a_device_that_cannot_be_a_peer_is_refused) {
  device_pool pool = make_pool(backend());
  for (const device_id peer : {plain_device, device_id{-1}, device_id{simulated_devices}}) {
    EXPECT_THROW(pool.enable_peer_access(peer), std::invalid_argument);
  }
  EXPECT_TRUE(fits(pool, make_stream(), mib));
}

TEST_P(device_features, pages_are_rdma_capable_where_the_device_allows_it) {
  EXPECT_TRUE(page_under(make_pool(backend()).allocate_sync(mib)).rdma);
  device_pool without = make_pool(backend(), {}, device_without_rdma);
  EXPECT_FALSE(page_under(without.allocate_sync(mib)).rdma);
}

TEST_P(device_features, a_pool_uses_the_backend_that_it_reports) {
  device_pool pool = make_pool(backend());
  take(pool, make_stream(), mib);
  EXPECT_EQ(pool.backend(), backend());
  EXPECT_EQ(sim::live_objects().allocations != 0, backend() == pool_backend::chunks);
  EXPECT_EQ(sim::live_objects().mappings != 0, backend() == pool_backend::virtual_memory);
}

INSTANTIATE_TEST_SUITE_P(, device_features, each_backend(), testing::PrintToStringParamName{});

using devices = pool_test;

TEST_F(devices, a_pool_chooses_chunks_only_where_virtual_memory_is_missing) {
  EXPECT_EQ(device_pool{}.backend(), pool_backend::virtual_memory);
  device_pool pool{plain_device};
  EXPECT_EQ(pool.backend(), pool_backend::chunks);
  EXPECT_EQ(page_under(pool.allocate_sync(mib)).device, plain_device.value());
}

TEST_F(devices, a_missing_backend_is_refused_with_an_alternative) {
  const auto make = [] { std::ignore = make_pool(pool_backend::virtual_memory, {}, plain_device); };
  EXPECT_TRUE(mentions(thrown<std::invalid_argument>(make), "chunks"));
}

TEST_F(devices, an_unknown_device_is_refused) {
  for (const device_id unknown : {device_id{-1}, device_id{simulated_devices}}) {
    EXPECT_THROW(device_pool{unknown}, std::invalid_argument);
    EXPECT_THROW(std::ignore = describe_device(unknown), std::invalid_argument);
    EXPECT_THROW(std::ignore = default_pool(unknown), std::invalid_argument);
  }
}

TEST_F(devices, the_current_device_is_that_of_the_context_or_else_the_first) {
  EXPECT_EQ(current_device().value(), 0);
  const context_scope scope{primary_context(1)};
  EXPECT_EQ(current_device().value(), 1);
  EXPECT_EQ(device_pool{}.device().value(), 1);
}

TEST_F(devices, are_described_as_the_driver_sees_them) {
  leave_on_device(gib);
  const device_info full = describe_device(device_id{0});
  const device_info plain = describe_device(plain_device);
  EXPECT_EQ(device_count(), simulated_devices);
  EXPECT_TRUE(describe_driver().simulated);
  EXPECT_EQ(full.total_bytes, device_bytes);
  EXPECT_EQ(full.free_bytes, gib);
  EXPECT_TRUE(full.virtual_memory && full.rdma);
  EXPECT_FALSE(plain.virtual_memory || plain.rdma);
}

TEST_F(devices, with_none_a_pool_cannot_be_made) {
  in_fresh_process([] {
    sim::configure({});
    EXPECT_EQ(device_count(), 0);
    EXPECT_THROW(device_pool{device_id{0}}, no_device_error);
  });
}

TEST_F(devices, a_stream_belongs_to_its_device_under_any_other) {
  const context_scope scope{primary_context(0)};
  const stream owned{device_id{1}};
  CUcontext home = nullptr;
  check(cu().stream_get_ctx(owned.get(), &home));
  EXPECT_TRUE(home == primary_context(1));
  EXPECT_TRUE(current_context() == primary_context(0));
}

}  // namespace
}  // namespace millpond::test
