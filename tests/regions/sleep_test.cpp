#include <stdexcept>

#include "regions/fixture.hpp"

namespace millpond::test {
namespace {

using sleep_in_mode = residency_mode_test;

TEST_P(sleep_in_mode, pages_go_back_to_the_driver_and_contents_come_back_at_their_addresses) {
  device_pool pool = mapped_pool();
  std::vector<filled> all;
  for (const std::size_t bytes : {std::size_t{1}, 3 * kib, 700 * kib, 5 * mib + 1, 20 * mib}) {
    all.push_back(take_filled_in("a", pool, first(), bytes));
  }
  const std::size_t live = pool.usage().live_bytes;
  for (int round = 0; round < 2; ++round) {
    sleep({"a"});
    EXPECT_EQ(sim::memory().held_bytes, 0);
    EXPECT_EQ(pool.usage().held_bytes, 0);
    EXPECT_EQ(pool.usage().sleeping_bytes, live);
    EXPECT_TRUE(usage_of("a").asleep);
    EXPECT_EQ(usage_of("a").live_blocks, all.size());
    EXPECT_EQ(flaw_in(pool), "");
    wake({"a"});
    EXPECT_EQ(pool.usage().sleeping_bytes, 0);
    EXPECT_EQ(pool.usage().saved_bytes, 0);
    EXPECT_EQ(usage_of("a").held_bytes, sim::memory().held_bytes);
  }
  check_and_drop(pool, second(), all);
}

TEST_P(sleep_in_mode, only_live_bytes_are_saved) {
  device_pool pool = mapped_pool();
  const region_scope scope{"a"};
  make_old(pool, first());
  std::vector<filled> kept;
  std::vector<block> freed;
  for (const std::size_t bytes : {64 * kib, 64 * kib, mib, mib}) {
    kept.push_back(take_filled(pool, first(), bytes));
    freed.push_back(take(pool, first(), 7 * bytes));
  }
  give_back(pool, first(), freed);
  sleep();
  EXPECT_LE(pool.usage().saved_bytes, pool.usage().live_bytes + 16 * kib);
  EXPECT_EQ(usage_of("a").saved_bytes, pool.usage().saved_bytes);
  EXPECT_LE(pool.usage().saved_bytes, pinned());
  wake();
  check_and_drop(pool, first(), kept);
}

TEST_P(sleep_in_mode, blocks_that_are_not_kept_take_no_host_memory_and_are_usable_afterwards) {
  device_pool pool = mapped_pool();
  const filled dropped = take_filled_in("a", pool, first(), 16 * mib, {.keep = false});
  const filled kept = take_filled_in("a", pool, first(), mib);
  sleep();
  EXPECT_EQ(sim::memory().held_bytes, 0);
  EXPECT_LT(pool.usage().saved_bytes, 2 * mib);
  wake();
  EXPECT_FALSE(is_intact(second(), dropped));
  check_and_drop(pool, second(), {fill(second(), dropped), kept});
  pool.trim();
}

TEST_P(sleep_in_mode, a_block_in_a_view_comes_back) {
  device_pool pool = mapped_pool(striped_limit);
  const region_scope scope{"a"};
  const std::vector<filled> all = take_up_to_a_view(pool, first());
  sleep();
  EXPECT_EQ(sim::memory().held_bytes, 0);
  wake();
  check_and_drop(pool, second(), all);
  overwrite_all(pool, second(), 19 * mib);
}

TEST_P(sleep_in_mode, a_graph_runs_after_a_wake_also_on_the_blocks_that_it_alone_holds) {
  device_pool pool = mapped_pool();
  const region_scope scope{"a"};
  const filled older = take_filled(pool, first(), 3 * mib);
  capture recording{first()};
  read(first(), older);
  cycle(pool, first(), 6 * mib);
  const filled result = take_filled(pool, first(), 2 * mib);
  const owned_executable graph = instantiate(recording.end());
  sleep();
  EXPECT_EQ(sim::memory().held_bytes, 0);
  pool.trim();
  wake();
  check(cu().graph_launch(graph.get(), second()));
  check_and_drop(pool, second(), {older, result});
}

TEST_P(sleep_in_mode, regions_wake_separately_and_other_blocks_go_on_working) {
  device_pool pool = mapped_pool();
  const filled in_a = take_filled_in("a", pool, first(), 4 * mib);
  const filled in_b = take_filled_in("b", pool, first(), 4 * mib);
  const filled outside = take_filled(pool, first(), 4 * mib);
  sleep({"a", "b", "a"});
  check_and_drop(pool, first(), {outside, take_filled(pool, first(), kib)});
  wake({"b"});
  EXPECT_EQ(bytes_mapped(in_a), 0);
  check_and_drop(pool, first(), {in_b, take_filled_in("b", pool, first(), kib)});
  wake();
  check_and_drop(pool, first(), {in_a});
}

TEST_P(sleep_in_mode, blocks_are_freed_in_their_sleep_and_the_copy_goes_with_the_last) {
  device_pool pool = mapped_pool();
  const filled one = take_filled_in("a", pool, first(), 8 * mib);
  const filled other = take_filled_in("a", pool, first(), kib);
  pool.use_on(one.pointer, second());
  sleep();
  const std::size_t with_copy = pinned();
  const sim::gate held{first()};
  drop(pool, first(), one);
  drop(pool, first(), other);
  EXPECT_EQ(pool.usage().saved_bytes, 0);
  EXPECT_LT(pinned() + 8 * mib, with_copy);
  EXPECT_EQ(flaw_in(pool), "");
  wake();
  EXPECT_EQ(sim::memory().held_bytes, 0);
}

TEST_P(sleep_in_mode, a_wake_needs_no_room_for_what_was_freed_meanwhile) {
  device_pool pool = mapped_pool(32 * mib);
  const filled kept = take_filled_in("a", pool, first(), 4 * mib);
  const filled freed = take_filled_in("a", pool, first(), 20 * mib);
  sleep();
  drop(pool, first(), freed);
  const filled outside = take_filled(pool, first(), 20 * mib);
  wake();
  check_and_drop(pool, first(), {kept, outside});
}

TEST_P(sleep_in_mode, a_wake_takes_what_the_others_have_freed) {
  device_pool pool = mapped_pool(32 * mib);
  const filled kept = take_filled_in("a", pool, first(), 24 * mib);
  sleep();
  cycle(pool, second(), 28 * mib);
  wake();
  EXPECT_LE(sim::memory().peak_held_bytes, 32 * mib);
  check_and_drop(pool, first(), {kept});
}

TEST_P(sleep_in_mode, a_pool_that_dies_asleep_or_with_a_retained_copy_leaves_nothing) {
  for (const bool wakes : {false, true}) {
    {
      device_pool pool = mapped_pool(striped_limit);
      const region_scope scope{"a"};
      const std::vector<filled> all = take_up_to_a_view(pool, first());
      move_to_host({.blocks = {all.back().pointer}});
      sleep();
      if (wakes) wake({}, {.retain = true});
    }
    drain_devices();
    EXPECT_EQ(sim::live_objects().handles, 0);
    wake();
  }
}

TEST_P(sleep_in_mode, a_sleep_in_a_known_capture_is_refused_and_leaves_it_whole) {
  device_pool pool = mapped_pool();
  const filled kept = take_filled_in("a", pool, first(), mib);
  const auto refuses_in_capture_on = [&](CUstream stream) {
    capture recording{stream};
    EXPECT_TRUE(mentions(thrown<std::logic_error>([] { sleep(); }), "capture"));
    EXPECT_TRUE(
        mentions(thrown<std::logic_error>([] { move_to_host({.regions = {"a"}}); }), "capture"));
    EXPECT_EQ(recording.abandon(), CUDA_SUCCESS);
    EXPECT_FALSE(usage_of("a").asleep);
  };
  refuses_in_capture_on(make_blocking_stream().get());
  const declaration announced = pool.announce_capture();
  refuses_in_capture_on(second());
  check_and_drop(pool, first(), {kept});
}

TEST_P(sleep_in_mode, a_wake_leaves_a_capture_whole) {
  device_pool pool = mapped_pool();
  const filled kept = take_filled_in("a", pool, first(), mib);
  const filled dropped = take_filled_in("a", pool, first(), mib, {.keep = false});
  const filled freed = take_filled_in("a", pool, first(), 8 * mib);
  sleep();
  drop(pool, first(), freed);
  capture recording{second()};
  wake();
  EXPECT_EQ(recording.abandon(), CUDA_SUCCESS);
  check_and_drop(pool, first(), {kept, fill(first(), dropped)});
}

TEST_P(sleep_in_mode, a_bound_streams_blocks_sleep_and_what_it_freed_is_not_saved) {
  device_pool pool = mapped_pool();
  detail::pool_access::bind(pool, first());
  const region_scope scope{"a"};
  const filled kept = take_filled(pool, first(), 2 * mib);
  const filled later = take_filled(pool, first(), 8 * mib);
  cycle(pool, first(), 16 * mib);
  sleep();
  EXPECT_LT(pool.usage().saved_bytes, 11 * mib);
  drop(pool, first(), later);
  wake();
  EXPECT_LE(pool.usage().held_bytes, 6 * mib);
  check_and_drop(pool, first(), {kept});
}

INSTANTIATE_TEST_SUITE_P(, sleep_in_mode, testing::Bool(), mode_name);

using sleeping = residency_test;

TEST_F(sleeping, a_copy_of_several_chunks_comes_back_and_shrinks_at_a_trim) {
  device_pool pool = mapped_pool();
  const filled freed = take_filled_in("a", pool, first(), 129 * mib);
  const filled kept = take_filled_in("a", pool, first(), 3 * mib);
  sleep();
  EXPECT_EQ(pinned(), 132 * mib);
  drop(pool, first(), freed);
  pool.trim();
  EXPECT_EQ(pinned(), 4 * mib);
  wake();
  check_and_drop(pool, first(), {kept});
}

TEST_F(sleeping, a_repeated_call_copies_and_maps_nothing) {
  device_pool pool = mapped_pool();
  const filled kept = take_filled_in("a", pool, first(), 4 * mib);
  const auto work = [] {
    return sim::call_count("cuMemcpyAsync") + sim::call_count("cuMemMap") +
           sim::call_count("cuMemUnmap") + sim::call_count("cuCtxSynchronize");
  };
  sleep();
  std::uint64_t before = work();
  sleep({"a"});
  EXPECT_EQ(work(), before);
  wake({}, {.retain = true});
  const filled newer = fill(first(), kept);
  before = work();
  wake({"a"}, {.retain = true});
  EXPECT_EQ(work(), before);
  check_and_drop(pool, first(), {newer});
}

TEST_F(sleeping, a_retained_copy_serves_the_next_sleep_and_goes_at_a_plain_wake) {
  device_pool pool = mapped_pool();
  filled kept = take_filled_in("a", pool, first(), 8 * mib);
  sleep();
  wake({}, {.retain = true});
  EXPECT_EQ(pinned(), 8 * mib);
  kept = fill(first(), kept);
  const filled added = take_filled_in("a", pool, first(), mib);
  const std::uint64_t pinnings = sim::call_count("cuMemHostRegister");
  sleep();
  EXPECT_EQ(sim::call_count("cuMemHostRegister"), pinnings + 1);
  EXPECT_EQ(peak_pinned(), 9 * mib);
  wake({}, {.retain = true});
  wake();
  EXPECT_EQ(pinned(), 0);
  check_and_drop(pool, first(), {kept, added});
}

TEST_F(sleeping, a_wake_without_room_wakes_none_and_can_be_tried_again) {
  device_pool pool = mapped_pool(64 * mib);
  const filled in_a = take_filled_in("a", pool, first(), 16 * mib);
  const filled in_b = take_filled_in("b", pool, first(), 16 * mib);
  sleep();
  const auto expect_refusal = [&](out_of_memory_reason reason, std::size_t held) {
    try {
      wake();
      ADD_FAILURE() << "It woke";
    } catch (const out_of_memory& error) {
      EXPECT_EQ(error.reason(), reason);
      EXPECT_EQ(error.figures().sleeping_bytes, 32 * mib);
    }
    EXPECT_TRUE(usage_of("a").asleep && usage_of("b").asleep);
    EXPECT_EQ(sim::memory().held_bytes, held);
    EXPECT_EQ(flaw_in(pool), "");
  };
  leave_on_device(24 * mib);
  expect_refusal(out_of_memory_reason::device_full, 0);
  sim::set_foreign_bytes(0);
  const block outside = take(pool, first(), 40 * mib);
  expect_refusal(out_of_memory_reason::limit, 40 * mib);
  give_back(pool, first(), outside);
  wake();
  check_and_drop(pool, first(), {in_a, in_b});
}

TEST_F(sleeping, a_wake_takes_another_pools_idle_pages_and_what_the_device_understates) {
  sim::configure({{.total_bytes = 32 * mib, .page_cache_bytes = 16 * mib}, {}, {}, {}});
  device_pool pool = mapped_pool();
  device_pool other = mapped_pool();
  const filled one = take_filled_in("a", pool, first(), 12 * mib);
  sleep();
  cycle(other, second(), 24 * mib);
  wake();
  sleep();
  const block live = take(other, second(), 16 * mib);
  wake();
  give_back(other, second(), live);
  check_and_drop(pool, first(), {one});
}

TEST_F(sleeping, a_sleep_without_host_memory_changes_nothing_and_can_be_tried_again) {
  device_pool pool = mapped_pool();
  const filled in_a = take_filled_in("a", pool, first(), 8 * mib);
  const filled in_b = take_filled_in("b", pool, first(), 8 * mib);
  limit_pinned(12 * mib);
  EXPECT_TRUE(mentions(thrown<out_of_memory>([] { sleep(); }), "host"));
  EXPECT_FALSE(usage_of("a").asleep || usage_of("b").asleep);
  EXPECT_EQ(pinned(), 0);
  check_and_drop(pool, first(), {take_filled_in("a", pool, first(), mib)});
  EXPECT_TRUE(is_intact(first(), in_a));
  limit_pinned(16 * mib);
  sleep();
  wake();
  check_and_drop(pool, first(), {in_a, in_b});
}

TEST_F(sleeping, a_sleep_takes_a_pinned_pools_idle_memory) {
  device_pool pool = mapped_pool();
  const filled kept = take_filled_in("a", pool, first(), 8 * mib);
  pinned_pool staging;
  staging.deallocate(first(), staging.allocate(first(), 8 * mib), 8 * mib);
  limit_pinned(pinned());
  sleep();
  wake();
  check_and_drop(pool, first(), {kept});
}

TEST_F(sleeping, an_unknown_name_is_refused_before_anything_happens) {
  const region_scope scope{"a"};
  EXPECT_TRUE(mentions(thrown<std::invalid_argument>([] { sleep({"a", "typo"}); }), "typo"));
  EXPECT_FALSE(usage_of("a").asleep);
  EXPECT_TRUE(mentions(thrown<std::invalid_argument>([] { wake({"typo"}); }), "typo"));
}

TEST_F(sleeping, an_allocation_in_a_sleeping_region_is_refused_in_any_pool) {
  device_pool pool = mapped_pool();
  const region_scope scope{"weights"};
  cycle(pool, first(), mib);
  sleep();
  device_pool newer = mapped_pool();
  for (device_pool* each : {&pool, &newer}) {
    const std::string message = thrown<std::logic_error>([&] { cycle(*each, first(), mib); });
    EXPECT_TRUE(mentions(message, "weights"));
    EXPECT_TRUE(mentions(message, "asleep"));
  }
  EXPECT_THROW(std::ignore = pool.allocate_sync(mib), std::logic_error);
}

TEST_F(sleeping, a_sleep_in_a_capture_that_nobody_announced_is_refused) {
  device_pool pool = mapped_pool();
  const filled kept = take_filled_in("a", pool, first(), mib);
  {
    const capture recording{second()};
    EXPECT_TRUE(mentions(thrown<std::logic_error>([] { sleep(); }), "capture"));
  }
  check_and_drop(pool, first(), {kept});
}

TEST_F(sleeping, the_simulator_reports_a_touch) {
  device_pool pool = mapped_pool();
  const filled kept = take_filled_in("a", pool, first(), mib);
  sleep();
  read(first(), kept);
  EXPECT_TRUE(mentions(violation_text(), "sleeps"));
  sim::reset();
  drop(pool, first(), kept);
}

TEST_F(sleeping, one_call_covers_all_devices_and_waits_for_peers_which_keep_their_access) {
  const owned_stream remote = make_stream(primary_context(1));
  device_pool near = mapped_pool(striped_limit);
  device_pool far = make_pool(pool_backend::virtual_memory, {}, device_id{1});
  near.enable_peer_access(device_id{1});
  const region_scope scope{"a"};
  const std::vector<filled> all = take_up_to_a_view(near, first());
  synchronize();
  const filled over_there = take_filled(far, remote, 2 * mib);
  synchronize(primary_context(1));
  read(remote, all.back());
  sleep();
  EXPECT_EQ(sim::memory(0).held_bytes + sim::memory(1).held_bytes, 0);
  far.enable_peer_access(device_id{0});
  wake();
  EXPECT_TRUE(is_intact(first(), over_there));
  for (const filled& each : all) EXPECT_TRUE(is_intact(remote, each));
  EXPECT_EQ(current_context(), nullptr);
}

TEST_F(sleeping, a_sleep_waits_for_the_streams_of_another_context) {
  CUcontext other = new_context();
  {
    const owned_stream stream = make_stream(other);
    device_pool pool = mapped_pool();
    const filled kept = take_filled_in("a", pool, stream, mib);
    sleep();
    wake();
    check_and_drop(pool, first(), {kept});
  }
  drain_devices();
  check(cu().ctx_destroy(other));
}

TEST_F(sleeping, an_allocation_that_is_under_way_ends_before_the_sleep_begins) {
  device_pool pool = mapped_pool();
  paused_call pause{"cuStreamGetId"};
  auto taking = std::async(std::launch::async, [&] {
    const region_scope scope{"a"};
    return block{pool.allocate(first(), 4 * mib), 4 * mib};
  });
  EXPECT_TRUE(eventually([&] { return pause.reached(); }));
  auto falling = std::async(std::launch::async, [] { sleep(); });
  EXPECT_EQ(falling.wait_for(std::chrono::milliseconds{20}), std::future_status::timeout);
  pause.resume();
  falling.get();
  EXPECT_EQ(sim::memory().held_bytes, 0);
  drop(pool, first(), taking.get());
}

TEST_F(sleeping, a_fault_in_giving_up_one_part_of_a_region_does_not_stop_the_others) {
  device_pool pool = mapped_pool();
  for (const bool keep : {false, true}) {
    const region_scope scope{"a", {.keep = keep}};
    take(pool, first(), 2 * mib);
  }
  const std::size_t before = sim::memory().held_bytes;
  sim::inject_fault("cuMemUnmap", CUDA_ERROR_UNKNOWN);
  EXPECT_THROW(sleep({"a"}), cuda_error);
  EXPECT_EQ(sim::memory().held_bytes, before / 2);
  // The pool dies like this, and must leave nothing.
}

TEST_F(sleeping, other_threads_allocate_free_and_trim_while_the_copies_run) {
  device_pool pool = mapped_pool();
  std::vector<filled> all(3);
  for (filled& each : all) each = take_filled_in("a", pool, first(), 4 * mib);
  for (const bool falls : {true, false}) {
    // A wake queues its copies as it maps the pages.
    paused_call pause{falls ? "cuMemcpyAsync" : "cuStreamSynchronize"};
    auto changing = std::async(std::launch::async, [falls] { falls ? sleep() : wake(); });
    EXPECT_TRUE(eventually([&] { return pause.reached(); }));
    drop(pool, first(), all.back());
    all.pop_back();
    cycle(pool, second(), 8 * mib);
    pool.trim();
    pause.resume();
    changing.get();
  }
  check_and_drop(pool, first(), all);
}

TEST_F(sleeping, the_checker_finds_an_overrun_from_before_a_sleep_and_one_from_after) {
  turn_checking_on();
  sim::set_stream_lag(first(), until_awaited);
  device_pool pool = mapped_pool();
  for (const bool is_before : {true, false}) {
    const filled one = take_filled_in("a", pool, first(), kib, {.keep = false});
    const auto overrun = [&] { fill(first(), {one.pointer, one.bytes + 1}); };
    if (is_before) overrun();
    sleep();
    wake();
    if (!is_before) overrun();
    drop(pool, first(), one);
    pool.trim();
    const std::vector<error_report> reports = take_reports();
    ASSERT_EQ(reports.size(), 1) << is_before;
    EXPECT_EQ(reports.front().kind, error_kind::overrun);
  }
}

}  // namespace
}  // namespace millpond::test
