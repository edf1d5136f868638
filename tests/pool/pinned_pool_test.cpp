#include <sys/wait.h>
#include <unistd.h>

#include <cstring>
#include <random>
#include <tuple>

#include "pool/fixture.hpp"

namespace millpond::test {
namespace {

pinned_pool make_pinned(std::size_t limit) { return pinned_pool{pinned_pool_options{limit}}; }

/// Allocates, and writes from the CPU.
block stage(pinned_pool& pool, stream_ref stream, std::size_t bytes) {
  const block taken{pool.allocate(stream, bytes), bytes};
  sim::host_touch(taken.pointer, bytes);
  return taken;
}

/// Queues a read, as a copy to the device is, and frees.
void send(pinned_pool& pool, stream_ref stream, block staged) {
  read(stream, staged);
  pool.deallocate(stream, staged.pointer, staged.bytes);
}

void send_new(pinned_pool& pool, stream_ref stream, std::size_t bytes) {
  send(pool, stream, stage(pool, stream, bytes));
}

std::optional<out_of_memory_reason> reason_of(const std::function<void()>& body) {
  try {
    body();
  } catch (const out_of_memory& error) {
    return error.reason();
  }
  return std::nullopt;
}

/// Work ends only when it is waited for.
class pinned : public pool_test {
 protected:
  void SetUp() override {
    pool_test::SetUp();
    sim::set_lag(until_awaited);
  }
};

TEST_F(pinned, ever_larger_requests_do_not_leave_a_chunk_of_each_size_pinned) {
  pinned_pool pool;
  const owned_stream stream = make_stream();
  for (std::size_t bytes = 16 * mib; bytes <= 48 * mib; bytes += 2 * mib) {
    pool.deallocate(stream, pool.allocate(stream, bytes), bytes);
  }
  // Together they are 544 MiB.
  EXPECT_LE(pool.usage().peak_held_bytes, (256 + 48) * mib);
}

TEST_F(pinned, may_be_the_first_use_of_the_library) {
  in_fresh_process([] {
    pinned_pool pool;
    send_new(pool, {}, mib);
    EXPECT_GE(pool.trim(), mib);
  });
}

TEST_F(pinned, a_free_never_waits_and_the_cpu_gets_other_memory_meanwhile) {
  const owned_stream stream = make_stream();
  pinned_pool pool;
  const yielding_gate gate{stream.get()};
  // Enough for the stream to grow old.
  for (int round = 0; round < 1000; ++round) send_new(pool, stream, 4 * kib);
  on_other_thread([&] { send_new(pool, make_stream(), 4 * kib); });
  sim::host_touch(pool.allocate_sync(4 * kib), 4 * kib);
  EXPECT_FALSE(gate.host_waited());
  const pool_usage usage = pool.usage();
  EXPECT_GE(usage.pending_bytes + usage.unfenced_bytes, 1000 * (4 * kib));
}

TEST_F(pinned, a_full_pool_waits_for_the_copy_before_the_cpu_gets_its_block) {
  const owned_stream stream = make_stream();
  pinned_pool pool = make_pinned(4 * kib);
  const std::function<void()> requests[]{
      [&] { send_new(pool, stream, 4 * kib); },
      [&] { on_other_thread([&] { send_new(pool, make_stream(), 4 * kib); }); },
      [&] {
        void* const pointer = pool.allocate_sync(4 * kib);
        sim::host_touch(pointer, 4 * kib);
        pool.deallocate_sync(pointer, 4 * kib);
      }};
  for (const auto& request : requests) {
    const block staged = stage(pool, stream, 4 * kib);
    const yielding_gate gate{stream.get()};
    send(pool, stream, staged);
    request();
    EXPECT_TRUE(gate.host_waited());
  }
}

TEST_F(pinned, copies_flow_through_a_limit_and_reuse_what_is_pinned) {
  const owned_stream stream = make_stream();
  pinned_pool pool = make_pinned(16 * mib);
  for (int copy = 0; copy < 1000; ++copy) send_new(pool, stream, 4 * mib);
  EXPECT_LE(pool.usage().peak_held_bytes, 16 * mib);
  EXPECT_LE(sim::call_count("cuMemHostRegister"), 4U);
}

TEST_F(pinned, the_error_tells_the_limit_from_a_host_that_refuses) {
  pinned_pool limited = make_pinned(4 * mib);
  const block kept = stage(limited, {}, 3 * mib);
  EXPECT_EQ(reason_of([&] { stage(limited, {}, 2 * mib); }), out_of_memory_reason::limit);
  EXPECT_EQ(reason_of([&] { limited.reserve(5 * mib); }), out_of_memory_reason::limit);

  sim::set_pinned_limit(6 * mib);
  pinned_pool pool;
  EXPECT_EQ(reason_of([&] { stage(pool, {}, 4 * mib); }), out_of_memory_reason::upstream);
  EXPECT_EQ(pool.usage().held_bytes, 0U);
  send(limited, {}, kept);
  // The other pool's chunk is idle now.
  EXPECT_EQ(reason_of([&] { send_new(pool, {}, 4 * mib); }), std::nullopt);
}

TEST_F(pinned, sizes_are_not_rounded_to_powers_of_two) {
  constexpr std::size_t bytes = 256 * mib + 1;
  pinned_pool pool;
  const block odd = stage(pool, {}, bytes);
  EXPECT_LE(sim::pinned_memory().held_bytes, bytes + bytes / 100);
  send(pool, {}, odd);
  EXPECT_GE(pool.trim(), bytes);
  EXPECT_EQ(sim::pinned_memory().held_bytes, 0U);

  pinned_pool tight = make_pinned(2 * mib);
  const std::size_t count = 2 * mib / (4 * kib + 256);
  for (std::size_t each = 0; each < count; ++each) stage(tight, {}, 4 * kib + 1);
  EXPECT_EQ(tight.usage().live_blocks, count);
}

TEST_F(pinned, reserved_memory_serves_later_requests_and_trim_keeps_what_it_is_asked_to) {
  pinned_pool pool;
  EXPECT_EQ(sim::pinned_memory().held_bytes, 0U);
  pool.reserve(8 * mib);
  pool.reserve(16 * mib);
  const std::vector<block> used{stage(pool, {}, 8 * mib), stage(pool, {}, 5 * mib),
                                stage(pool, {}, 3 * mib)};
  EXPECT_EQ(sim::pinned_memory().held_bytes, 16 * mib);
  EXPECT_EQ(pool.trim(), 0U);
  for (const block each : used) send(pool, {}, each);
  EXPECT_EQ(pool.trim(8 * mib), 8 * mib);
  pool.reset_peak();
  EXPECT_EQ(pool.usage().peak_held_bytes, 8 * mib);
  EXPECT_EQ(sim::pinned_memory().held_bytes, 8 * mib);
}

TEST_F(pinned, a_block_lies_in_one_registration_and_is_aligned) {
  const owned_stream stream = make_stream();
  pinned_pool pool = make_pinned(32 * mib);
  std::mt19937 random{1};
  std::vector<block> live(4);
  for (int step = 0; step < 300; ++step) {
    block& slot = live[random() % live.size()];
    pool.deallocate(stream, slot.pointer, slot.bytes);
    const std::size_t alignment = std::size_t{1} << random() % 22;
    slot.bytes = 1 + random() % (std::size_t{2} << random() % 21);
    slot.pointer = pool.allocate(stream, slot.bytes, alignment);
    ASSERT_EQ(as_address(slot.pointer) % alignment, 0U);
    const std::vector<sim::physical_range> under = sim::resolve(slot.pointer, slot.bytes);
    ASSERT_TRUE(under.size() == 1 && under[0].bytes == slot.bytes) << "step " << step;
    sim::host_touch(slot.pointer, slot.bytes);
    write(stream, slot);
  }
}

TEST_F(pinned, more_than_the_host_has_is_refused_before_anything_is_pinned) {
  pinned_pool pool;
  for (const std::size_t bytes : {SIZE_MAX, SIZE_MAX - 255, std::size_t{1} << 63, gib << 20}) {
    EXPECT_TRUE(reason_of([&] { stage(pool, {}, bytes); }));
    EXPECT_TRUE(reason_of([&] { pool.reserve(bytes); }));
  }
  EXPECT_EQ(pool.usage().pages_created, 0U);
}

TEST_F(pinned, falls_back_on_the_drivers_memory_where_registration_fails) {
  for (const int failure : {CUDA_ERROR_NOT_SUPPORTED, CUDA_ERROR_OUT_OF_MEMORY}) {
    pinned_pool pool;
    sim::inject_fault("cuMemHostRegister", failure);
    std::memset(stage(pool, {}, 2 * mib).pointer, 1, 2 * mib);
    send_new(pool, {}, 2 * mib);
    EXPECT_EQ(sim::live_objects().host_allocations, 1U);
    EXPECT_EQ(sim::live_objects().registrations, 1U);
    pool = pinned_pool{};
    pool.trim();
  }
}

TEST_F(pinned, does_not_register_where_any_device_cannot) {
  std::vector<sim::device_spec> specs(simulated_devices);
  specs.back().host_registration = false;
  sim::configure(specs);
  pinned_pool pool;
  send_new(pool, {}, mib);
  EXPECT_EQ(sim::call_count("cuMemHostRegister"), 0U);
  EXPECT_EQ(sim::live_objects().host_allocations, 1U);
}

TEST_F(pinned, one_pool_serves_the_streams_of_two_devices) {
  const owned_stream streams[]{make_stream(primary_context(0)), make_stream(primary_context(1))};
  pinned_pool pool = make_pinned(4 * kib);
  for (int copy = 0; copy < 1000; ++copy) {
    const context_scope current{primary_context(copy / 2 % 2)};
    send_new(pool, streams[copy % 2], 4 * kib);
  }
  EXPECT_EQ(pool.usage().pages_created, 1U);
}

TEST_F(pinned, a_block_whose_fence_failed_is_not_reused_under_its_copy) {
  const owned_stream stream = make_stream(primary_context(1));
  pinned_pool pool;
  const block staged = stage(pool, stream, 2 * mib);
  sim::inject_fault("cuEventRecord", CUDA_ERROR_INVALID_HANDLE);
  send(pool, stream, staged);
  EXPECT_EQ(take_reports().size(), 1U);
  EXPECT_NE(stage(pool, make_stream(), 2 * mib).pointer, staged.pointer);
}

TEST_F(pinned, use_on_a_default_stream_means_the_device_that_was_current_then) {
  const owned_stream stream = make_stream();
  pinned_pool pool = make_pinned(2 * mib);
  const block shared = stage(pool, stream, 2 * mib);
  {
    const context_scope current{primary_context(1)};
    pool.use_on(shared.pointer, stream_ref::legacy());
    sim::touch({CU_STREAM_LEGACY, 1}, shared.pointer, shared.bytes);
  }
  const context_scope current{primary_context(0)};
  pool.deallocate(stream, shared.pointer, shared.bytes);
  EXPECT_EQ(stage(pool, stream, 2 * mib).pointer, shared.pointer);
}

TEST_F(pinned, a_graph_keeps_its_blocks_from_the_cpu_even_within_its_capture) {
  const owned_stream stream = make_stream();
  pinned_pool pool = make_pinned(4 * mib);
  {
    capture recording{stream.get()};
    const block first = stage(pool, stream, 2 * mib);
    send(pool, stream, first);
    const block second = stage(pool, stream, 2 * mib);
    send(pool, stream, second);
    const owned_executable graph = instantiate(recording.end());
    EXPECT_NE(first.pointer, second.pointer);
    check(cu().graph_launch(graph.get(), stream.get()));
    EXPECT_EQ(pool.trim(), 0U);
    EXPECT_TRUE(reason_of([&] { stage(pool, stream, 2 * mib); }));
  }
  EXPECT_EQ(pool.trim(), 4 * mib);
}

TEST_F(pinned, a_child_forked_while_it_grows_drops_it_without_the_driver) {
  std::optional<pinned_pool> pool{std::in_place};
  const block inherited = stage(*pool, {}, mib);
  std::memset(inherited.pointer, 0x11, mib);
  paused_call pause{"cuMemHostRegister"};
  auto growing = std::async(std::launch::async, [&] { send_new(*pool, make_stream(), 4 * mib); });
  EXPECT_TRUE(eventually([&] { return pause.reached(); }));
  const pid_t child = fork();
  if (child == 0) {
    alarm(10);
    const bool refuses = !thrown<std::exception>([&] { std::ignore = pool->allocate(1); }).empty();
    pool->deallocate(inherited.pointer, mib);
    pool.reset();
    _exit(refuses && sim::calls_after_fork() == 0 ? 0 : 1);
  }
  pause.resume();
  growing.get();
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
  EXPECT_EQ(static_cast<const char*>(inherited.pointer)[mib - 1], 0x11);
}

}  // namespace
}  // namespace millpond::test
