// The end of a pool, a thread and a process.

#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <tuple>

#include "pool/fixture.hpp"

namespace millpond::test {
namespace {

struct owned_block {
  ~owned_block() {
    if (pool) give_back(*pool, stream, used);
  }

  void take_from(const device_pool& source, stream_ref on) {
    stream = on;
    used = take(pool.emplace(source), on, mib);
  }

  std::optional<device_pool> pool;
  stream_ref stream;
  block used;
};

using dying_pool = setting_test;

TEST_P(dying_pool, waits_for_no_work_and_its_memory_comes_back_after_it) {
  const owned_stream stream = make_stream();
  std::optional<device_pool> pool = make_pool(backend());
  const declaration declared = make_kind(*pool, stream, kind());
  const std::vector<block> used{take(*pool, stream, 4 * kib), take(*pool, stream, 64 * mib)};
  yielding_gate gate{stream.get()};
  give_back(*pool, stream, used);
  pool.reset();
  EXPECT_FALSE(gate.host_waited());
  EXPECT_EQ(violation_text(), "");
  gate.open();
  drain_devices();
  EXPECT_EQ(sim::memory().held_bytes, 0U);
}

TEST_P(dying_pool, its_pending_pages_are_not_missed_by_the_next_pool) {
  sim::set_lag(until_awaited);
  leave_on_device(gib);
  for (int round = 0; round < 100; ++round) {
    device_pool pool = make_pool(backend());
    const test_stream stream{pool, kind()};
    ASSERT_TRUE(fits(pool, stream, 600 * mib)) << "round " << round;
  }
}

INSTANTIATE_TEST_SUITE_P(, dying_pool, each_backend_and_stream_kind(),
                         testing::PrintToStringParamName{});

using lifetime = setting_test;

TEST_P(lifetime, copies_share_one_pool_and_keep_it_alive) {
  std::optional<device_pool> original = make_pool(backend());
  device_pool copy = *original;
  EXPECT_TRUE(copy == *original);
  EXPECT_TRUE(copy != make_pool(backend()));
  const block used = take(*original, {}, mib);
  original.reset();
  EXPECT_EQ(copy.usage().live_bytes, mib);
  give_back(copy, {}, used);
}

TEST_P(lifetime, an_idle_pool_gives_its_memory_back_as_it_dies) {
  {
    device_pool pool = make_pool(backend());
    cycle(pool, make_stream(), 64 * mib);
    synchronize();
  }
  EXPECT_EQ(sim::memory().held_bytes, 0U);
}

TEST_P(lifetime, live_blocks_die_with_the_pool_but_not_under_their_work) {
  sim::set_lag(until_awaited);
  {
    device_pool pool = make_pool(backend());
    take(pool, make_stream(), 64 * mib);
  }
  drain_devices();
  EXPECT_EQ(sim::memory().held_bytes, 0U);
}

TEST_P(lifetime, dead_pools_do_not_pile_up) {
  sim::set_lag(until_awaited);
  const owned_stream stream = make_stream();
  for (int round = 0; round < 40; ++round) {
    {
      device_pool pool = make_pool(backend());
      cycle(pool, stream, 100 * mib);
    }
    synchronize();
  }
  EXPECT_LE(sim::memory().peak_held_bytes, 256 * mib);
}

TEST_P(lifetime, a_thread_local_object_may_free_in_its_destructor) {
  device_pool pool = make_pool(backend(), 64 * mib);
  std::thread{[&] {
    thread_local owned_block made_before_the_first_call;
    made_before_the_first_call.take_from(pool, stream_ref::per_thread());
  }}.join();
  EXPECT_EQ(pool.usage().live_blocks, 0U);
  EXPECT_TRUE(fits(pool, {}, 64 * mib));
}

TEST_P(lifetime, a_thread_may_outlive_the_pools_that_it_used) {
  std::thread{[] {
    const owned_stream stream = make_stream();
    // The next pool may well get the address of the last.
    for (int round = 0; round < 3; ++round) {
      std::optional<device_pool> pool = make_pool(backend());
      cycle(*pool, stream, 4 * kib, 300);
      EXPECT_EQ(pool->usage().held_bytes, sim::memory().held_bytes);
      on_other_thread([&] { pool.reset(); });
      drain_devices();
    }
  }}.join();
}

TEST_P(lifetime, nothing_calls_the_driver_after_the_exit_handler) {
  in_fresh_process([] {
    // These two end after the library's handler, which the first pool registers.
    static owned_block early;
    std::atexit([] {
      sim::set_hook([](std::string_view call) {
        std::fprintf(stderr, "%s after the exit handler\n", std::string{call}.c_str());
        return CUDA_ERROR_DEINITIALIZED;
      });
    });
    thread_local owned_block of_this_thread;

    sim::set_lag(until_awaited);
    device_pool pool = make_pool(backend());
    set_default_pool(pool);
    early.take_from(make_pool(backend()), {});
    of_this_thread.take_from(pool, stream_ref::per_thread());
    static owned_block late;
    late.take_from(make_pool(backend()), {});
    take(pool, make_stream(), 64 * mib);
  });
}

enum child_status { child_passed, child_allocated, child_ran_out_of_memory, child_called_driver };

child_status drop_everything(std::optional<device_pool>& pool, declaration& declared,
                             stream_ref stream, block inherited) {
  try {
    std::ignore = pool->allocate(stream, 256);
    return child_allocated;
  } catch (const out_of_memory&) {
    return child_ran_out_of_memory;
  } catch (const std::exception&) {
    pool->deallocate(stream, inherited.pointer, inherited.bytes);
    declared.end();
    pool.reset();
  }
  return sim::calls_after_fork() == 0 ? child_passed : child_called_driver;
}

TEST_P(lifetime, a_forked_child_drops_its_copy_without_the_driver_and_cannot_allocate) {
  std::optional<device_pool> pool = make_pool(backend());
  const test_stream stream{*pool, stream_kind::old};
  declaration declared = pool->declare_stream(stream);
  const block inherited = take(*pool, stream, 8 * mib);

  // The fork comes while another thread is deep inside the pool.
  paused_call pause{backend() == pool_backend::chunks ? "cuMemAlloc" : "cuMemCreate"};
  auto growing = std::async(std::launch::async, [&] { cycle(*pool, make_stream(), gib); });
  EXPECT_TRUE(eventually([&] { return pause.reached(); }));
  const pid_t child = fork();
  if (child == 0) {
    alarm(10);
    _exit(drop_everything(pool, declared, stream, inherited));
  }
  pause.resume();
  growing.get();
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_TRUE(testing::ExitedWithCode(child_passed)(status)) << "Wait status " << status;
  give_back(*pool, stream, inherited);
}

INSTANTIATE_TEST_SUITE_P(, lifetime, each_backend(), testing::PrintToStringParamName{});

}  // namespace
}  // namespace millpond::test
