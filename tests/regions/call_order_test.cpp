// Under which context, mode and locks the driver is called, and what other threads may do
// meanwhile.

#include <functional>

#include "regions/fixture.hpp"

namespace millpond::test {
namespace {

/// Long enough for a thread that nothing holds back to finish.
constexpr std::chrono::milliseconds brief{30};

template <class Future>
bool is_held_back(const Future& work) {
  return work.wait_for(brief) == std::future_status::timeout;
}

class residency_calls : public residency_test {
 protected:
  /// Runs `deed`, and `rival` on another thread from the `nth` call of that name. The call goes on
  /// when the rival has ended or seems stuck, and the result says which.
  static bool holds_back(std::string_view name, const std::function<void()>& deed,
                         const std::function<void()>& rival, int nth = 1) {
    std::future<void> work;
    bool was_held = false;
    sim::set_hook([&, own = std::this_thread::get_id()](std::string_view call) {
      if (std::this_thread::get_id() != own || call != name || --nth != 0) return 0;
      work = std::async(std::launch::async, rival);
      was_held = is_held_back(work);
      return 0;
    });
    deed();
    sim::set_hook({});
    EXPECT_TRUE(work.valid()) << "There was no call of " << name;
    if (work.valid()) work.get();
    return was_held;
  }
};

TEST_F(residency_calls, memory_changes_under_the_pools_context_and_in_relaxed_mode) {
  device_pool pool = make_overflowing_pool(striped_limit, 64 * mib);
  const region_scope scope{"a"};
  std::vector<filled> all = take_up_to_a_view(pool, first());
  sim::set_hook([expected = primary_context()](std::string_view call) {
    if (!call.starts_with("cuMem") || call == "cuMemGetAllocationGranularity") return 0;
    EXPECT_EQ(current_context(), expected) << call;
    EXPECT_EQ(capture_mode(), CU_STREAM_CAPTURE_MODE_RELAXED) << call;
    return 0;
  });
  const block overflowed{pool.allocate(first(), 20 * mib), 20 * mib};
  drop(pool, first(), overflowed);
  sleep();
  wake();
  // The first maps the copy's target, and the next two are the tries to show the new page.
  sim::inject_fault("cuMemMap", CUDA_ERROR_UNKNOWN, 2, 2);
  EXPECT_THROW(move_to_host({.regions = {"a"}}), cuda_error);
  sleep();
  wake();
  move_to_host({.regions = {"a"}});
  move_to_device({.regions = {"a"}});
  sim::set_hook({});
  expect_overflow_warning();
  check_and_drop(pool, first(), all);
}

TEST_F(residency_calls, no_region_grows_while_anothers_pages_come_or_go) {
  device_pool pool = mapped_pool();
  const filled kept = take_filled_in("a", pool, first(), 4 * mib);
  const filled freed = take_filled_in("a", pool, first(), 8 * mib);
  const auto grow = [&] { take(pool, second(), 32 * mib); };
  give_back(pool, first(), take_filled_in("a", pool, first(), 8 * mib));
  EXPECT_TRUE(holds_back(
      "cuMemUnmap", [] { sleep(); }, grow))
      << "Idle pages go";
  drop(pool, first(), freed);
  EXPECT_TRUE(holds_back(
      "cuMemCreate", [] { wake(); }, grow));
  EXPECT_TRUE(holds_back(
      "cuMemUnmap", [] { sleep(); }, grow))
      << "Live pages go";
  wake();
  EXPECT_TRUE(holds_back(
      "cuMemCreate", [] { move_to_host({.regions = {"a"}}); }, grow));
  check_and_drop(pool, first(), {kept});
}

TEST_F(residency_calls, a_wake_maps_its_later_pages_while_the_first_copies_run) {
  device_pool pool = mapped_pool();
  std::vector<filled> all(3);
  for (filled& each : all) each = take_filled_in("a", pool, first(), 48 * mib);
  sleep();
  std::string order;
  sim::set_hook([&](std::string_view call) {
    if (call == "cuMemMap") order += 'm';
    if (call == "cuMemcpyAsync") order += 'c';
    if (call == "cuStreamSynchronize") order += 's';
    return 0;
  });
  wake();
  sim::set_hook({});
  EXPECT_THAT(order, testing::MatchesRegex("m+cm+cs"));
  check_and_drop(pool, first(), all);
}

// Both change the table of pages, which the turn's holder reads without the central lock.
TEST_F(residency_calls, a_wakes_end_and_a_sleeping_regions_last_free_wait_for_the_turn) {
  device_pool pool = mapped_pool();
  const filled kept = take_filled_in("a", pool, first(), 4 * mib);
  std::optional<paused_call> pause;
  std::future<block> growing;
  const auto take_the_turn = [&] {
    pause.emplace("cuMemCreate");
    growing = std::async(std::launch::async, [&] { return take(pool, second(), 32 * mib); });
    EXPECT_TRUE(eventually([&] { return pause->reached(); }));
  };
  const auto expect_to_wait = [&](const std::future<void>& work) {
    EXPECT_TRUE(is_held_back(work));
    pause.reset();
    growing.wait();
    work.wait();
  };
  sleep();
  paused_call copying{"cuStreamSynchronize"};
  const auto waking = std::async(std::launch::async, [] { wake(); });
  EXPECT_TRUE(eventually([&] { return copying.reached(); }));
  take_the_turn();
  copying.resume();
  expect_to_wait(waking);

  sleep();
  take_the_turn();
  expect_to_wait(std::async(std::launch::async, [&] { drop(pool, first(), kept); }));
}

TEST_F(residency_calls, a_trim_takes_nothing_from_under_a_sleep_or_a_wake) {
  device_pool pool = mapped_pool();
  const filled freed = take_filled_in("a", pool, first(), 8 * mib);
  const filled in_b = take_filled_in("b", pool, first(), 2 * mib);
  const auto free_and_trim = [&] {
    drop(pool, first(), freed);
    pool.trim();
  };
  // "a" is between two of its steps while "b" is copied, unless they come in the other order.
  holds_back(
      "cuMemcpyAsync", [] { sleep(); }, [&] { pool.trim(); }, 2);
  holds_back(
      "cuStreamSynchronize", [] { wake(); }, free_and_trim, 2);
  check_and_drop(pool, first(), {in_b});
}

TEST_F(residency_calls, a_trim_leaves_the_copy_alone_that_a_free_is_giving_back) {
  device_pool pool = mapped_pool();
  const filled last = take_filled_in("a", pool, first(), mib);
  sleep();
  holds_back(
      "cuMemHostUnregister", [&] { drop(pool, first(), last); }, [&] { pool.trim(); });
  EXPECT_EQ(pool.usage().saved_bytes, 0);
}

TEST_F(residency_calls, nobody_is_given_the_rest_of_a_page_that_is_leaving_the_device) {
  device_pool pool = mapped_pool();
  const filled leaving = take_filled(pool, first(), kib);
  filled newer;
  holds_back(
      "cuMemcpyAsync", [&] { move_to_host({.blocks = {leaving.pointer}}); },
      [&] { newer = take_filled(pool, second(), kib); });
  EXPECT_EQ(bytes_on_host(newer), 0);
  check_and_drop(pool, second(), {leaving, newer});
}

TEST_F(residency_calls, a_neighbour_that_is_freed_in_a_move_does_not_take_it_past_the_limit) {
  device_pool pool = mapped_pool(8 * mib);
  const filled wanted = take_filled(pool, first(), 3 * mib);
  const filled neighbour = take_filled(pool, first(), mib);
  move_to_host({.blocks = {wanted.pointer, neighbour.pointer}});
  const filled other = take_filled(pool, first(), 6 * mib);
  const auto move = [&] {
    EXPECT_THROW(move_to_device({.blocks = {wanted.pointer}}), out_of_memory);
  };
  holds_back("cuMemGetInfo", move, [&] {
    drop(pool, second(), neighbour);
    check(cu().stream_synchronize(second()));
    // A miss, which looks for what has been freed.
    on_other_thread([&] { std::ignore = fits(pool, make_stream(), 8 * mib); });
  });
  EXPECT_LE(sim::memory().peak_held_bytes, 8 * mib);
  check_and_drop(pool, first(), {wanted, other});
}

}  // namespace
}  // namespace millpond::test
