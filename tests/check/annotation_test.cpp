// What compute-sanitizer is told.

#include "check/fixture.hpp"
#include "check/nvtx_tool.hpp"

namespace millpond::test {
namespace {

class annotations : public check_test {
 protected:
  void TearDown() override {
    unsetenv("NV_SANITIZER_INJECTION_PORT_BASE");
    drain_devices();
    EXPECT_EQ(nvtx::misuse(), "");
    EXPECT_EQ(nvtx::heaps() + nvtx::regions(), 0);
  }
};

TEST_F(annotations, a_region_is_exactly_a_live_block_and_has_no_neighbour) {
  device_pool pool = pool_with("check:sanitizer");
  EXPECT_EQ(pool.backend(), pool_backend::chunks);
  for (const std::size_t bytes : {100UL, 256UL}) {
    char* const used = get(pool, first(), bytes);
    EXPECT_TRUE(nvtx::allows(get(pool, first(), bytes), bytes));
    EXPECT_TRUE(nvtx::allows(used, bytes));
    EXPECT_FALSE(nvtx::allows(used + bytes, 1));
    EXPECT_FALSE(nvtx::allows(used - 1, 1));
    pool.deallocate(first(), used, bytes);
    EXPECT_NE(get(pool, first(), bytes), used);
    EXPECT_FALSE(nvtx::allows(used, 1));
  }
  EXPECT_EQ(sim::call_count("cuMemsetD16Async") + sim::call_count("cuMemcpyAsync"), 0);
}

TEST_F(annotations, the_checking_mode_annotates_only_under_the_sanitizer) {
  device_pool alone = pool_with();
  EXPECT_FALSE(nvtx::allows(get(alone, first(), 100), 100));
  setenv("NV_SANITIZER_INJECTION_PORT_BASE", "49152", 1);
  device_pool watched = pool_with();
  EXPECT_TRUE(nvtx::allows(get(watched, first(), 100), 100));
}

TEST_F(annotations, a_graphs_blocks_stay_allowed_until_their_memory_is_reused) {
  device_pool pool = pool_with("check:sanitizer");
  std::vector<block> captured;
  {
    capture capturing{first()};
    for (const std::size_t bytes : {4 * kib, 100UL, 8 * kib, 100UL}) {
      captured.push_back(take(pool, first(), bytes));
      give_back(pool, first(), captured.back());
    }
    const owned_graph graph = capturing.end();
    ASSERT_TRUE(overlap(captured[0], captured[1]));
    cycle(pool, first(), 100);
    for (const block& each : captured) EXPECT_TRUE(nvtx::allows(each.pointer, each.bytes));
  }
  bool reused = false;
  for (const block& each : take_many(pool, first(), 3000, 100)) {
    reused = reused || overlap(each, captured[0]);
    ASSERT_TRUE(nvtx::allows(each.pointer, 100));
    ASSERT_FALSE(nvtx::allows(static_cast<char*>(each.pointer) + 100, 1));
  }
  EXPECT_TRUE(reused);
}

}  // namespace
}  // namespace millpond::test
