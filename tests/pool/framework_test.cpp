// What the plug-ins of frameworks rest on.

#include <stdexcept>
#include <tuple>

#include <millpond/detail/framework.hpp>

#include "pool/fixture.hpp"

namespace millpond::test {
namespace {

using plug_in_support = setting_test;
INSTANTIATE_TEST_SUITE_P(backends, plug_in_support, each_backend());

TEST_P(plug_in_support, a_lowered_limit_gives_back_idle_pages_and_holds_until_it_is_lifted) {
  device_pool pool = make_pool(backend());
  const owned_stream stream = make_stream();
  cycle(pool, stream.get(), gib);

  pool.set_limit(256 * mib);
  EXPECT_EQ(pool.options().limit, 256 * mib);
  EXPECT_LE(pool.usage().held_bytes, 256 * mib);
  EXPECT_EQ(refusal(pool, stream.get(), 257 * mib).reason(), out_of_memory_reason::limit);
  EXPECT_TRUE(fits(pool, stream.get(), 250 * mib));

  pool.set_limit(std::nullopt);
  EXPECT_EQ(pool.options().limit, std::nullopt);
  EXPECT_TRUE(fits(pool, stream.get(), 2 * gib));
}

TEST_P(plug_in_support, a_limit_can_be_raised_far_above_the_first_one) {
  device_pool pool = make_pool(backend(), 16 * mib);
  const owned_stream stream = make_stream();
  const block kept = take(pool, stream.get(), 8 * mib);
  pool.set_limit(4 * gib);
  give_back(pool, stream.get(), take_many(pool, stream.get(), 30, 128 * mib));
  give_back(pool, stream.get(), kept);
  EXPECT_LE(pool.usage().peak_held_bytes, 4 * gib);
}

TEST_P(plug_in_support, a_limit_below_the_live_bytes_keeps_them_and_stops_growth) {
  device_pool pool = make_pool(backend());
  const owned_stream stream = make_stream();
  const block kept = take(pool, stream.get(), 64 * mib);
  pool.set_limit(32 * mib);
  EXPECT_FALSE(fits(pool, stream.get(), 16 * mib));
  give_back(pool, stream.get(), kept);
  EXPECT_TRUE(fits(pool, stream.get(), 16 * mib));
}

TEST_P(plug_in_support, page_counters_follow_what_the_pool_holds) {
  device_pool pool = make_pool(backend());
  const owned_stream stream = make_stream();
  const block small = take(pool, stream.get(), kib);
  cycle(pool, stream.get(), 64 * mib);
  const pool_usage full = pool.usage();
  pool.trim();

  const detail::page_counters taken = detail::pool_access::pages(pool);
  EXPECT_EQ(taken.bytes[0].peak, full.held_bytes);
  EXPECT_EQ(taken.bytes[1].value, pool.usage().held_bytes);
  EXPECT_EQ(taken.bytes[2].value, 0);
  EXPECT_EQ(taken.pages[0].total, full.pages_created);
  give_back(pool, stream.get(), small);
}

TEST_P(plug_in_support, a_block_is_shared_at_its_offset_or_the_backend_to_use_is_named) {
  device_pool pool = make_pool(backend());
  const owned_stream stream = make_stream();
  const std::vector<block> blocks = take_many(pool, stream.get(), 3, kib);
  const auto share = [&](int which) {
    return detail::share_block(pool.device(), blocks[which].pointer);
  };
  if (backend() == pool_backend::chunks) {
    EXPECT_EQ(share(2).handle, share(0).handle);
    EXPECT_EQ(share(2).offset - share(0).offset, 2 * kib);
  } else {
    EXPECT_TRUE(mentions(thrown<std::invalid_argument>([&] { share(2); }), "backend:chunks"));
  }
  give_back(pool, stream.get(), blocks);
}

TEST_F(pool_test, the_pool_is_found_under_adaptors_but_not_under_a_cache) {
  const device_pool pool{device_id{0}};
  const any_resource<> stack = tracking_adaptor{statistics_adaptor{limit_adaptor{pool, gib}}};
  ASSERT_NE(detail::pool_under(stack), nullptr);
  EXPECT_EQ(*detail::pool_under(stack), pool);
  EXPECT_EQ(detail::pool_under(caching_pool{pool}), nullptr);
}

TEST_F(pool_test, a_scope_of_the_process_counts_each_block_of_each_device_resource_once) {
  device_pool pool{device_id{0}};
  void* const older = pool.allocate_sync(mib);
  {
    const statistics_scope scope{"every resource"};
    std::vector<any_resource<>> resources{pool, statistics_adaptor{pool},
                                          cuda_resource{device_id{0}}, async_resource{device_id{0}},
                                          managed_resource{device_id{0}}};
    std::vector<void*> blocks;
    on_other_thread([&] {
      for (any_resource<>& each : resources) blocks.push_back(each.allocate_sync(1000));
    });
    EXPECT_EQ(pool.allocate_sync(0), nullptr);
    for (std::size_t at = 0; at < blocks.size(); ++at) {
      resources[at].deallocate_sync(blocks[at], 1000);
    }
    EXPECT_EQ(scope.get_bytes_counter(), (counter{0, 5000, 5000}));
    EXPECT_EQ(scope.get_allocations_counter(), (counter{0, 5, 5}));
  }
  pool.deallocate_sync(older, mib);
  EXPECT_EQ(process_scopes().at(0).bytes, (counter{0, 5000, 5000}));
  EXPECT_TRUE(mentions(process_report(), "every resource"));
}

}  // namespace
}  // namespace millpond::test
