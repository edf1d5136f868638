#include <gmock/gmock.h>
#include <sys/wait.h>
#include <unistd.h>

#include <optional>
#include <thread>
#include <tuple>

#include "gpu/harness.hpp"

namespace millpond::gpu {
namespace {

struct owned_block {
  ~owned_block() {
    if (pool) pool->deallocate_sync(pointer, mib);
  }

  void allocate(const device_pool& from) { pointer = pool.emplace(from).allocate_sync(mib); }

  std::optional<device_pool> pool;
  void* pointer = nullptr;
};

[[noreturn]] void exit_with_live_blocks(pool_backend backend) {
  // The default handler prints, and the parent expects silence.
  set_error_handler({});
  // Made before the first pool, so destroyed after the library's exit handler.
  static owned_block early;
  thread_local owned_block per_thread;

  device_pool pool = make_pool(backend);
  set_default_pool(pool);
  early.allocate(pool);
  per_thread.allocate(pool);
  static owned_block late;
  late.allocate(make_pool(backend));

  const owned_stream stream = make_stream();
  delay(stream, std::chrono::milliseconds{50});
  allocate_written(pool, stream, 64 * mib);
  exit_with_verdict();
}

enum child_status { child_passed, child_allocated, child_ran_out_of_memory };

child_status drop_everything(std::optional<device_pool>& pool, stream_ref stream,
                             const block& inherited) {
  child_status status = child_allocated;
  try {
    std::ignore = pool->allocate(stream, 64 * kib);
  } catch (const out_of_memory&) {
    status = child_ran_out_of_memory;
  } catch (const std::exception&) {
    status = child_passed;
  }
  pool->deallocate(stream, inherited.pointer, inherited.bytes);
  pool.reset();
  return status;
}

using gpu_process = backend_test;

TEST_P(gpu_process, exit_with_live_blocks_and_pending_work_is_clean) {
  EXPECT_EXIT(exit_with_live_blocks(GetParam()), testing::ExitedWithCode(0), testing::Eq(""));
}

TEST_P(gpu_process, forked_child_drops_its_copy_and_the_parents_data_is_intact) {
  std::optional<device_pool> pool = make_pool(GetParam());
  const owned_stream stream = make_stream();
  const owned_stream busy = make_stream();
  make_old(*pool, stream, 64 * kib);
  const block inherited = allocate_written(*pool, stream, 8 * mib);
  require(cudaDeviceSynchronize());

  // It borrows the one handle, so that the child's is the last.
  const std::jthread allocator{[&](const std::stop_token& stop) {
    while (!stop.stop_requested()) make_old(*pool, busy, 3 * mib);
  }};
  for (int round = 0; round < 3; ++round) {
    const pid_t child = fork();
    ASSERT_NE(child, -1);
    if (child == 0) {
      alarm(10);
      // The exit handlers include the CUDA runtime's, which is not under test.
      _exit(drop_everything(pool, stream, inherited));
    }
    int status = 0;
    ASSERT_EQ(waitpid(child, &status, 0), child);
    EXPECT_TRUE(testing::ExitedWithCode(child_passed)(status)) << "Wait status " << status;
  }

  check_and_free(*pool, stream, inherited);
  EXPECT_FALSE(take_mismatch());
}

INSTANTIATE_TEST_SUITE_P(, gpu_process, both_backends(), testing::PrintToStringParamName{});

}  // namespace
}  // namespace millpond::gpu
