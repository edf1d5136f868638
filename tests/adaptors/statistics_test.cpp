#include <limits>
#include <stdexcept>

#include "adaptors/upstreams.hpp"

namespace millpond::test {
namespace {

struct statistics : testing::Test {
  void* take(std::size_t bytes) { return stats.allocate(some_stream, bytes); }
  void give(void* pointer, std::size_t bytes) { stats.deallocate(some_stream, pointer, bytes); }

  fake_upstream upstream;
  statistics_adaptor<> stats{upstream};
};

TEST_F(statistics, count_requested_bytes_and_empty_requests_but_no_failures) {
  static_assert(noexcept(stats.get_bytes_counter())&& noexcept(stats.get_allocations_counter()));
  void* const first = take(10);
  stats.deallocate_sync(stats.allocate_sync(7, 4096), 7, 4096);
  give(take(0), 0);
  upstream->hook = [](const upstream_call&) { throw std::bad_alloc{}; };
  EXPECT_THROW(take(1000), std::bad_alloc);
  upstream->hook = {};
  EXPECT_EQ(stats.get_bytes_counter(), (counter{10, 17, 17}));
  EXPECT_EQ(stats.get_allocations_counter(), (counter{1, 2, 3}));

  statistics_adaptor copy = stats;
  copy.deallocate(some_stream, first, 10);
  EXPECT_EQ(stats.get_bytes_counter(), (counter{0, 17, 17}));
}

TEST_F(statistics, pop_folds_the_inner_pair_into_the_outer) {
  take(10);
  EXPECT_EQ(stats.push_counters(), std::pair(counter{10, 10, 10}, counter{1, 1, 1}));
  EXPECT_EQ(stats.get_bytes_counter(), counter{});
  give(take(50), 50);
  EXPECT_EQ(stats.pop_counters(), std::pair(counter{0, 50, 50}, counter{0, 1, 1}));
  take(20);
  EXPECT_EQ(stats.get_bytes_counter(), (counter{30, 60, 80}));
  EXPECT_EQ(stats.get_allocations_counter(), (counter{2, 2, 3}));
}

TEST_F(statistics, an_inner_value_may_go_negative) {
  void* const outer = take(100);
  stats.push_counters();
  give(outer, 100);
  take(30);
  EXPECT_EQ(stats.pop_counters(), std::pair(counter{-70, 0, 30}, counter{0, 0, 1}));
  EXPECT_EQ(stats.get_bytes_counter(), (counter{30, 100, 130}));
}

TEST_F(statistics, the_last_pair_cannot_be_popped) {
  take(5);
  EXPECT_THROW(stats.pop_counters(), std::out_of_range);
  take(5);
  EXPECT_EQ(stats.get_bytes_counter(), (counter{10, 10, 10}));
}

TEST_F(statistics, a_total_that_wraps_leaves_value_and_peak_right) {
  constexpr std::int64_t huge = std::int64_t{1} << 61;
  for (int round = 0; round < 9; ++round) give(take(huge), huge);
  take(huge + 1);
  EXPECT_EQ(stats.get_bytes_counter(), (counter{huge + 1, huge + 1, 2 * huge + 1}));
}

TEST_F(statistics, scopes_nest_and_disturb_neither_each_other_nor_the_stack) {
  const statistics_scope outer{stats, "outer"};
  take(10);
  {
    const statistics_scope inner{stats, "inner"};
    stats.push_counters();
    give(take(50), 50);
    EXPECT_EQ(inner.get_bytes_counter(), (counter{0, 50, 50}));
  }
  take(20);
  EXPECT_EQ(stats.pop_counters().first, (counter{20, 50, 70}));
  EXPECT_EQ(outer.get_bytes_counter(), (counter{30, 60, 80}));
  EXPECT_EQ(outer.get_allocations_counter(), (counter{2, 2, 3}));
}

TEST_F(statistics, a_scope_has_its_own_peak_below_an_earlier_one) {
  give(take(1000), 1000);
  for (const counted_threads threads : {counted_threads::all, counted_threads::own}) {
    const statistics_scope scope{stats, "later", threads};
    give(take(8), 8);
    give(take(3), 3);
    EXPECT_EQ(scope.get_bytes_counter(), (counter{0, 8, 11}));
  }
}

TEST_F(statistics, a_scope_outlives_the_last_handle) {
  const statistics_scope scope{stats, "orphan"};
  take(4);
  stats = statistics_adaptor{upstream};
  take(9);
  EXPECT_EQ(scope.get_bytes_counter(), (counter{4, 4, 4}));
}

TEST_F(statistics, the_table_sums_the_runs_of_a_name_and_has_the_highest_peak_first) {
  void* const earlier = take(2048);
  for (const std::size_t bytes : {100U, 300U, 200U}) {
    const statistics_scope step{stats, "step"};
    const statistics_scope unlisted{stats, ""};
    take(bytes);
  }
  const statistics_scope open{stats, "still open", counted_threads::own};
  give(take(mib), mib);
  give(earlier, 2048);
  EXPECT_EQ(stats.scopes().at(1).bytes, (counter{600, 300, 600}));
  EXPECT_EQ(stats.report(),
            "    Peak     Total       Kept  Allocations  Runs  Threads  Scope\n"
            "1.00 MiB  1.00 MiB  -2.00 KiB            1     1      own  still open\n"
            "   300 B     600 B      600 B            3     3      all  step\n");
}

TEST_F(statistics, names_stay_text_in_the_report) {
  const std::string name = "a\x1b[2J\nb\xc2\x9b \xc3\xa9 %s";
  const statistics_scope scope{stats, name};
  EXPECT_EQ(stats.scopes().at(0).name, name);
  EXPECT_TRUE(mentions(stats.report(), "  a\\x1b[2J\\x0ab\\xc2\\x9b \xc3\xa9 %s\n"));
}

}  // namespace
}  // namespace millpond::test
