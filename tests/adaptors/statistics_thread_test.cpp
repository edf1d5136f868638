#include <barrier>
#include <latch>
#include <mutex>
#include <random>

#include "adaptors/upstreams.hpp"

namespace millpond::test {
namespace {

struct statistics_under_threads : testing::Test {
  fake_upstream upstream;
  statistics_adaptor<> stats{upstream};
};

TEST_F(statistics_under_threads, scopes_that_overlap_and_end_out_of_order_keep_their_own_peaks) {
  const statistics_scope overall{stats, "overall"};
  std::barrier step{2};
  on_threads(2, [&](unsigned index) {
    const std::int64_t bytes = index == 0 ? 10 : 30;
    if (index == 1) step.arrive_and_wait();
    {
      const statistics_scope own{stats, std::to_string(index), counted_threads::own};
      void* const pointer = stats.allocate(some_stream, static_cast<std::size_t>(bytes));
      if (index == 0) step.arrive_and_wait();
      step.arrive_and_wait();
      if (index == 1) step.arrive_and_wait();
      stats.deallocate(some_stream, pointer, static_cast<std::size_t>(bytes));
      EXPECT_EQ(own.get_bytes_counter(), (counter{0, bytes, bytes}));
    }
    if (index == 0) step.arrive_and_wait();
  });
  EXPECT_EQ(overall.get_bytes_counter(), (counter{0, 40, 40}));
  EXPECT_EQ(stats.get_bytes_counter(), (counter{0, 40, 40}));
}

// A mutex puts the calls in one order, which a plain counter can follow. Blocks change threads.
TEST_F(statistics_under_threads, match_a_plain_counter_when_calls_take_turns) {
  std::mutex turn;
  std::vector<block> live;
  std::pair<counter, counter> model;
  on_threads(4, [&](unsigned index) {
    std::minstd_rand random{index + 1};
    const statistics_scope own{stats, "", counted_threads::own};
    counter own_model;
    for (int call = 0; call < 3000; ++call) {
      if (random() % 8 == 0) std::this_thread::yield();
      const std::lock_guard lock{turn};
      if (random() % 16 >= live.size()) {
        const std::size_t bytes = random() % 1000;
        live.push_back({stats.allocate(some_stream, bytes), bytes});
        model.first += static_cast<std::int64_t>(bytes);
        model.second += 1;
        own_model += static_cast<std::int64_t>(bytes);
      } else {
        stats.deallocate(some_stream, live.back().pointer, live.back().bytes);
        model.first -= static_cast<std::int64_t>(live.back().bytes);
        model.second -= 1;
        own_model -= static_cast<std::int64_t>(live.back().bytes);
        live.pop_back();
      }
      if (random() % 64 == 0) {
        ASSERT_EQ(stats.push_counters(), std::exchange(model, {}));
      }
    }
    EXPECT_EQ(own.get_bytes_counter(), own_model);
  });
}

// A block is surely live between its two calls, and surely not outside the upstream's.
TEST_F(statistics_under_threads, peaks_lie_between_the_callers_and_the_upstreams) {
  for (unsigned round = 0; round < 40; ++round) {
    stats = statistics_adaptor{upstream};
    high_water most;
    high_water least;
    most.follow(upstream);
    std::atomic<std::int64_t> total{0};
    std::latch start{5};
    on_threads(5, [&](unsigned index) {
      std::minstd_rand random{round * 5 + index + 1};
      start.arrive_and_wait();
      for (int call = 0; call < 2000; ++call) {
        if (index == 0) {
          if (call % 2 == 0 && round % 2 == 0) {
            stats.push_counters();
            const statistics_scope passing{stats, "passing"};
            stats.pop_counters();
          }
          continue;
        }
        const auto bytes = static_cast<std::int64_t>(1 + random() % 1000);
        void* const pointer = stats.allocate(some_stream, static_cast<std::size_t>(bytes));
        least.change(bytes);
        total += bytes;
        least.change(-bytes);
        stats.deallocate(some_stream, pointer, static_cast<std::size_t>(bytes));
      }
    });
    const counter bytes = stats.get_bytes_counter();
    ASSERT_GE(bytes.peak, least.peak());
    ASSERT_LE(bytes.peak, most.peak());
    ASSERT_EQ(bytes, (counter{0, bytes.peak, total}));
    ASSERT_EQ(stats.get_allocations_counter().total, 4 * 2000);
  }
}

TEST_F(statistics_under_threads, a_reader_never_sees_a_free_without_its_allocation) {
  std::atomic<void*> handed{nullptr};
  std::atomic<int> working{2};
  on_threads(3, [&](unsigned index) {
    while (index == 2 && working != 0) {
      const std::int64_t value = stats.get_allocations_counter().value;
      ASSERT_TRUE(value >= 0 && value <= 3) << value;
    }
    if (index == 2) return;
    for (int call = 0; call < 20000; ++call) {
      if (void* const other = handed.exchange(stats.allocate(some_stream, 1))) {
        stats.deallocate(some_stream, other, 1);
      }
    }
    --working;
  });
  EXPECT_EQ(stats.get_allocations_counter().value, 1);
  EXPECT_LE(stats.get_allocations_counter().peak, 3);
}

TEST_F(statistics_under_threads, hundreds_of_threads_at_once_are_all_counted) {
  constexpr std::int64_t threads = 300;
  std::latch all_hold{threads};
  on_threads(threads, [&](unsigned /*index*/) {
    const statistics_scope own{stats, "own", counted_threads::own};
    void* const pointer = stats.allocate(some_stream, 2);
    all_hold.arrive_and_wait();
    stats.deallocate(some_stream, pointer, 2);
  });
  EXPECT_EQ(stats.get_bytes_counter(), (counter{0, 2 * threads, 2 * threads}));
  EXPECT_EQ(stats.scopes().at(0).bytes, (counter{0, 2, 2 * threads}));
}

TEST_F(statistics_under_threads, a_scope_follows_its_thread_to_the_end_and_no_later_one) {
  std::optional<statistics_scope> scope;
  on_threads(1, [&](unsigned /*index*/) {
    thread_local std::shared_ptr<void> freed_at_exit;
    freed_at_exit.reset(stats.allocate(some_stream, 7),
                        [this](void* pointer) { stats.deallocate(some_stream, pointer, 7); });
    scope.emplace(stats, "first", counted_threads::own);
  });
  on_threads(1, [&](unsigned /*index*/) { take_and_free(stats, 100); });
  EXPECT_EQ(scope->get_bytes_counter(), (counter{-7, 0, 0}));
  EXPECT_EQ(stats.get_bytes_counter(), (counter{0, 100, 107}));
}

}  // namespace
}  // namespace millpond::test
