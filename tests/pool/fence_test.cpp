// When a stream is fenced, and what its fences then cover.

#include "pool/fixture.hpp"

namespace millpond::test {
namespace {

class fences : public pool_test {
 protected:
  void SetUp() override {
    pool_test::SetUp();
    sim::set_lag(until_awaited);
  }

  static device_pool mapped_pool(std::optional<std::size_t> limit = {}) {
    return make_pool(pool_backend::virtual_memory, limit);
  }
};

TEST_F(fences, all_but_the_newest_may_be_seen_to_have_passed) {
  device_pool pool = mapped_pool();
  const owned_stream stream = make_stream();
  const std::vector<block> used = take_many(pool, stream, 2, 4 * kib);
  give_back(pool, stream, used[0]);
  synchronize();
  give_back(pool, stream, used[1]);
  EXPECT_EQ(pool.usage().pending_bytes, 4 * kib);
}

TEST_F(fences, an_old_stream_leaves_few_bytes_unfenced) {
  device_pool pool = mapped_pool();
  const test_stream stream{pool, stream_kind::old};
  for (const block used : take_many(pool, stream, 40, 900 * kib)) {
    give_back(pool, stream, used);
    ASSERT_LE(pool.usage().unfenced_bytes, unfenced_allowance);
  }
}

// However small, each may pin a page.
TEST_F(fences, an_old_stream_leaves_few_blocks_unfenced) {
  device_pool pool = mapped_pool();
  const test_stream stream{pool, stream_kind::old};
  give_back(pool, stream, take_many(pool, stream, 1000, 256));
  EXPECT_LE(pool.usage().unfenced_bytes / 256, 64U);
}

TEST_F(fences, an_old_stream_fences_the_last_of_several_large_blocks) {
  device_pool pool = mapped_pool();
  const test_stream stream{pool, stream_kind::old};
  give_back(pool, stream, take_many(pool, stream, 2, mib));
  EXPECT_EQ(pool.usage().unfenced_bytes, 0U);
}

TEST_F(fences, the_end_of_a_declaration_covers_the_last_frees) {
  device_pool pool = mapped_pool();
  const owned_stream stream = make_stream();
  declaration declared = pool.declare_stream(stream);
  cycle(pool, stream, 4 * kib);
  ASSERT_EQ(pool.usage().unfenced_bytes, 4 * kib);
  declared.end();
  EXPECT_EQ(pool.usage().unfenced_bytes, 0U);
}

// That context may be gone by the time of a trim.
TEST_F(fences, a_stream_of_the_users_own_context_fences_every_free) {
  CUcontext context = new_context();
  for (const stream_kind kind : {stream_kind::old, stream_kind::declared}) {
    device_pool pool = mapped_pool();
    const test_stream stream{pool, kind, make_stream(context)};
    cycle(pool, stream, 256);
    EXPECT_EQ(pool.usage().unfenced_bytes, 0U);
    pool.trim();
  }
}

TEST_F(fences, a_pinned_pools_stream_grows_old_under_another_device) {
  pinned_pool pool;
  const owned_stream stream = make_stream(primary_context(1));
  const context_scope elsewhere{primary_context(0)};
  for (int i = 0; i < 1000; ++i) pool.deallocate(stream, pool.allocate(stream, 256), 256);
  EXPECT_LT(pool.usage().fences_recorded, 500U);
}

TEST_F(fences, one_that_a_per_thread_stream_owes_comes_with_its_next_free) {
  const stream_ref mine = stream_ref::per_thread();
  for (const stream_kind kind : {stream_kind::young, stream_kind::old}) {
    device_pool pool = mapped_pool();
    const owned_stream owner = make_stream();
    if (kind == stream_kind::old) make_old(pool, mine);
    const block shared = take(pool, owner, mib);
    pool.use_on(shared.pointer, mine);
    on_other_thread([&] { give_back(pool, owner, shared); });
    ASSERT_GE(pool.usage().unfenced_bytes, mib);
    cycle(pool, mine, 256);
    EXPECT_EQ(pool.usage().unfenced_bytes, 0U);
  }
}

TEST_F(fences, one_that_a_stream_owes_is_not_forgotten_when_it_is_declared) {
  device_pool pool = mapped_pool();
  const owned_stream stream = make_stream();
  const std::vector<block> older = take_many(pool, stream, 2, 4 * kib);
  {
    const capture active{stream.get()};
    give_back(pool, stream, older[0]);
  }
  ASSERT_EQ(pool.usage().unfenced_bytes, 4 * kib);
  const declaration declared = pool.declare_stream(stream);
  give_back(pool, stream, older[1]);
  EXPECT_EQ(pool.usage().unfenced_bytes, 0U);
}

TEST_F(fences, an_unfenced_block_does_not_hide_the_fenced_memory_that_it_merges_with) {
  device_pool pool = mapped_pool(gib);
  const test_stream stream{pool, stream_kind::old};
  const block fenced = take(pool, stream, 600 * mib);
  const block neighbour = take(pool, stream, 2 * mib);
  give_back(pool, stream, {fenced, neighbour});
  // A miss moves the neighbour from the cache to the heap.
  take(pool, stream, mib);
  EXPECT_EQ(pool.usage().unfenced_bytes, neighbour.bytes);
  EXPECT_TRUE(fits(pool, make_stream(), 590 * mib));
}

TEST_F(fences, memory_behind_a_late_one_is_not_held_back_by_the_next_free) {
  device_pool pool = mapped_pool(gib);
  const test_stream declared{pool, stream_kind::declared};
  const owned_stream rival = make_stream();
  const block early = take(pool, declared, 2 * mib);
  const block neighbour = take(pool, declared, 10 * mib);
  give_back(pool, declared, early);
  // The search fences the declared stream.
  ASSERT_FALSE(fits(pool, rival, gib));
  synchronize();
  give_back(pool, declared, neighbour);
  EXPECT_TRUE(overlap(take(pool, rival, early.bytes), early));
}

TEST_F(fences, the_rest_of_a_block_of_two_streams_stays_behind_both) {
  device_pool pool = mapped_pool(40 * mib);
  const owned_stream owner = make_stream();
  const owned_stream reader = make_stream();
  const block shared = take(pool, owner, 40 * mib);
  sim::order_after(reader.get(), owner.get());
  pool.use_on(shared.pointer, reader);
  read(reader, shared);
  pool.deallocate(owner, shared.pointer, shared.bytes);
  take(pool, make_stream(), 20 * mib);
  take(pool, make_stream(), 20 * mib);
  EXPECT_EQ(violation_text(), "");
}

TEST_F(fences, a_branch_follows_the_frees_of_all_dead_branches_with_its_handle) {
  device_pool pool = mapped_pool(40 * mib);
  const owned_stream origin = make_stream();
  capture active{origin.get()};
  const std::vector<block> used = take_many(pool, origin, 2, 20 * mib);
  const owned_event start = record_event(origin.get());
  const auto on_branch = [&](const std::function<void(CUstream)>& body) {
    const owned_stream branch = make_stream();
    check(cu().stream_wait_event(branch.get(), start.get(), 0));
    body(branch.get());
    wait_for_stream(origin.get(), branch.get());
  };
  for (const block each : used) on_branch([&](CUstream on) { give_back(pool, on, each); });
  on_branch([&](CUstream on) { cycle(pool, on, 40 * mib); });
  check(cu().graph_launch(instantiate(active.end()).get(), origin.get()));
  EXPECT_EQ(violation_text(), "");
}

TEST_F(fences, the_legacy_stream_is_not_made_to_wait_while_a_blocking_stream_captures) {
  device_pool pool = mapped_pool(64 * mib);
  cycle(pool, make_stream(), 40 * mib);
  const owned_stream blocking = make_blocking_stream();
  capture active{blocking.get()};
  const block taken{pool.allocate(stream_ref::legacy(), 40 * mib), 40 * mib};
  EXPECT_EQ(active.abandon(), CUDA_SUCCESS);
  give_back(pool, stream_ref::legacy(), taken);
}

TEST_F(fences, a_trim_waits_for_none_that_frees_nothing) {
  device_pool pool = mapped_pool();
  const owned_stream stream = make_stream();
  cycle(pool, stream, 64 * mib);
  const yielding_gate gate{stream.get()};
  cycle(pool, stream, 256);
  take(pool, stream, 256);
  EXPECT_GE(pool.trim(), 64 * mib);
  EXPECT_FALSE(gate.host_waited());
}

TEST_F(fences, a_trim_makes_up_for_one_whose_synchronisation_failed) {
  device_pool pool = mapped_pool();
  const test_stream stream{pool, stream_kind::old};
  sim::inject_fault("cuCtxSynchronize", CUDA_ERROR_UNKNOWN);
  EXPECT_THROW(pool.trim(), cuda_error);
  pool.trim();
  EXPECT_EQ(pool.usage().held_bytes, 0U);
}

}  // namespace
}  // namespace millpond::test
