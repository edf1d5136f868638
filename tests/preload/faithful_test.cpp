// What a program may rely on of the driver's allocations. It must hold under the preloaded library.

#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <atomic>

#include "preload/program.hpp"

namespace millpond::test {
namespace {

CUdeviceptr take_on(CUstream stream, std::size_t bytes) {
  CUdeviceptr block = 0;
  check(MILLPOND_CALL(cuMemAllocAsync, 11020)(&block, bytes, stream));
  return block;
}

CUmemoryPool default_pool_of_driver() {
  CUmemoryPool pool = nullptr;
  check(cu().device_get_default_mem_pool(&pool, 0));
  return pool;
}

std::size_t figure_of(CUmemoryPool pool, CUmemPool_attribute attribute) {
  cuuint64_t figure = 0;
  check(cu().mem_pool_get_attribute(pool, attribute, &figure));
  return figure;
}

char byte_at(CUdeviceptr address, CUstream stream) {
  char value = 0;
  check(cu().memcpy_async(as_address(&value), address, 1, stream));
  check(cu().stream_synchronize(stream));
  return value;
}

template <class Value>
Value ask(CUpointer_attribute attribute, CUdeviceptr inside) {
  Value alone{};
  Value among_others{};
  void* target = static_cast<void*>(&among_others);
  check(cu().pointer_get_attribute(static_cast<void*>(&alone), attribute, inside));
  check(cu().pointer_get_attributes(1, &attribute, &target, inside));
  EXPECT_EQ(alone, among_others);
  return alone;
}

TEST_F(MILLPOND_SUITE, blocks_are_aligned_and_usable_on_any_stream_at_once) {
  for (const std::size_t bytes : {std::size_t{1}, 700 * kib + 1, 2 * mib + 1, 70 * mib}) {
    const std::array blocks{take(bytes), take(bytes)};
    EXPECT_GE(served_bytes(), if_preloaded(2 * bytes));
    for (const CUdeviceptr each : blocks) {
      EXPECT_EQ(each % (bytes > mib ? 64 * kib : 512), 0U);
      check(cu().memset_async(each, 7, bytes, other()));
      EXPECT_EQ(byte_at(each + bytes - 1, other()), 7);
      check(cu().mem_free(each));
    }
  }
  EXPECT_EQ(served_bytes(), 0U);
}

TEST_F(MILLPOND_SUITE, a_free_waits_for_every_stream_and_an_allocation_for_none) {
  check(cu().mem_free(take(8 * mib)));
  const CUdeviceptr block = take(4 * mib);
  const hold busy{stream(), 5 * a_moment};
  check(cu().memset_async(block, 1, 4 * mib, stream()));
  const CUdeviceptr later = take(4 * mib);
  EXPECT_EQ(cu().stream_query(stream()), CUDA_ERROR_NOT_READY);
  check(cu().mem_free(block));
  EXPECT_EQ(cu().stream_query(stream()), CUDA_SUCCESS);
  check(cu().mem_free(later));
}

TEST_F(MILLPOND_SUITE, bad_calls_get_the_drivers_errors_and_harm_nothing) {
  CUdeviceptr none = 0;
  EXPECT_EQ(cu().mem_alloc(&none, 0), CUDA_ERROR_INVALID_VALUE);
  EXPECT_EQ(cu().mem_alloc(&none, 900 * gib), CUDA_ERROR_OUT_OF_MEMORY);
  EXPECT_EQ(cu().mem_free(0), CUDA_SUCCESS);
  const CUdeviceptr kept = take(32 * mib);
  const CUdeviceptr freed = take(32 * mib);
  check(cu().memset_async(kept, 3, 32 * mib, stream()));
  check(cu().mem_free(freed));
  EXPECT_EQ(cu().mem_free(freed), CUDA_ERROR_INVALID_VALUE);
  EXPECT_EQ(cu().mem_free(kept + 512), CUDA_ERROR_INVALID_VALUE);
  EXPECT_EQ(byte_at(kept + 512, stream()), 3);
  check(cu().mem_free(kept));
  std::thread{[&] { EXPECT_EQ(cu().mem_alloc(&none, 1), CUDA_ERROR_INVALID_CONTEXT); }}.join();
}

TEST_F(MILLPOND_SUITE, a_pitched_block_has_the_drivers_pitch) {
  const auto take_pitched = MILLPOND_CALL(cuMemAllocPitch, 3020);
  CUdeviceptr block = 0;
  std::size_t pitch = 0;
  check(take_pitched(&block, &pitch, 1000, 300, 4));
  EXPECT_EQ(pitch, 1024U);
  EXPECT_EQ(served_bytes(), if_preloaded(300 * pitch));
  check(cu().memset_async(block, 1, 300 * pitch, stream()));
  check(cu().mem_free(block));
  EXPECT_EQ(take_pitched(&block, &pitch, 1000, 300, 3), CUDA_ERROR_INVALID_VALUE);
}

TEST_F(MILLPOND_SUITE, stream_ordered_calls_never_wait_and_keep_their_order) {
  check(cu().mem_free_async(take_on(stream(), 64 * mib), stream()));
  synchronize();
  hold busy{stream()};
  const CUdeviceptr first = take_on(stream(), 8 * mib);
  EXPECT_EQ(served_bytes(), if_preloaded(8 * mib));
  check(cu().memset_async(first, 1, 8 * mib, stream()));
  check(cu().mem_free_async(first, stream()));
  const CUdeviceptr second = take_on(other(), 8 * mib);
  const CUdeviceptr third = take(8 * mib);
  check(cu().memset_async(second, 2, 8 * mib, other()));
  check(cu().memset_async(third, 3, 8 * mib, other()));
  EXPECT_EQ(cu().stream_query(stream()), CUDA_ERROR_NOT_READY);
  busy.release();
  synchronize();
  EXPECT_EQ(byte_at(second, other()), 2);
  EXPECT_EQ(byte_at(third, other()), 3);
  check(cu().mem_free_async(second, other()));
  check(cu().mem_free(third));
}

TEST_F(MILLPOND_SUITE, the_default_pool_is_served_by_name_and_an_own_one_is_not) {
  const owned_pool own = make_driver_pool();
  for (CUmemoryPool pool : {default_pool_of_driver(), own.get()}) {
    CUdeviceptr block = 0;
    check(MILLPOND_CALL(cuMemAllocFromPoolAsync, 11020)(&block, 8 * mib, pool, stream()));
    EXPECT_EQ(served_bytes(), pool == own.get() ? 0 : if_preloaded(8 * mib));
    check(cu().memset_async(block, 4, 8 * mib, stream()));
    EXPECT_EQ(byte_at(block + mib, stream()), 4);
    EXPECT_EQ(figure_of(pool, CU_MEMPOOL_ATTR_USED_MEM_CURRENT), 8 * mib);
    // The simulator lacks that attribute.
    if (!simulated()) {
      EXPECT_EQ(ask<CUmemoryPool>(CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE, block), pool);
    }
    check(cu().mem_free_async(block, stream()));
    synchronize();
  }
}

TEST_F(MILLPOND_SUITE, the_default_pools_figures_count_stream_ordered_blocks_alone) {
  CUmemoryPool pool = default_pool_of_driver();
  const auto reset = [pool](CUmemPool_attribute peak) {
    cuuint64_t zero = 0;
    check(cu().mem_pool_set_attribute(pool, peak, &zero));
  };
  reset(CU_MEMPOOL_ATTR_USED_MEM_HIGH);
  const CUdeviceptr plain = take(64 * mib);
  const CUdeviceptr kept = take_on(stream(), 4 * mib);
  check(cu().mem_free_async(take_on(stream(), 8 * mib), stream()));
  synchronize();
  EXPECT_EQ(figure_of(pool, CU_MEMPOOL_ATTR_USED_MEM_CURRENT), 4 * mib);
  EXPECT_EQ(figure_of(pool, CU_MEMPOOL_ATTR_USED_MEM_HIGH), 12 * mib);
  EXPECT_GE(figure_of(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT), 4 * mib);

  reset(CU_MEMPOOL_ATTR_USED_MEM_HIGH);
  EXPECT_LE(figure_of(pool, CU_MEMPOOL_ATTR_USED_MEM_HIGH), 4 * mib);
  EXPECT_GE(figure_of(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH), 12 * mib);
  check(cu().mem_free_async(kept, stream()));
  check(cu().mem_free(plain));
  synchronize();
  EXPECT_EQ(figure_of(pool, CU_MEMPOOL_ATTR_USED_MEM_CURRENT), 0U);
}

TEST_F(MILLPOND_SUITE, trimming_the_default_pool_waits_for_nothing_and_gives_back_what_is_idle) {
  const auto held_bytes = [] {
    return is_preloaded()
               ? detail::existing_default_pools().front().usage().held_bytes
               : figure_of(default_pool_of_driver(), CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT);
  };
  const CUdeviceptr in_use = take_on(stream(), 512 * mib);
  check(cu().mem_free_async(take_on(other(), gib), other()));
  synchronize();
  hold busy{stream()};
  check(cu().memset_async(in_use, 1, 512 * mib, stream()));
  check(cu().mem_free_async(in_use, stream()));
  check(cu().mem_pool_trim_to(default_pool_of_driver(), 0));
  EXPECT_EQ(cu().stream_query(stream()), CUDA_ERROR_NOT_READY);
  EXPECT_LT(held_bytes(), gib);
  EXPECT_GE(held_bytes(), if_preloaded(512 * mib));
  busy.release();
  synchronize();
  check(cu().mem_pool_trim_to(default_pool_of_driver(), 0));
  EXPECT_LT(held_bytes(), 128 * mib);
}

TEST_F(MILLPOND_SUITE, a_block_is_ready_although_its_memory_was_freed_on_a_busy_stream) {
  if (!is_preloaded()) GTEST_SKIP() << "the driver may refuse it";
  const std::size_t bytes = free_memory() / 4 * 3;
  const CUdeviceptr first = take_on(stream(), bytes);
  const hold busy{stream(), 5 * a_moment};
  check(cu().memset_async(first, 1, mib, stream()));
  check(cu().mem_free_async(first, stream()));
  const CUdeviceptr second = take(bytes);
  EXPECT_EQ(cu().stream_query(stream()), CUDA_SUCCESS);
  check(cu().mem_free(second));
}

TEST_F(MILLPOND_SUITE, a_free_under_another_context_waits_for_that_one_too) {
  if (!is_preloaded()) GTEST_SKIP() << "the simulator's own free waits for one context";
  const CUdeviceptr block = take(mib);
  CUcontext own = new_context();
  {
    const context_scope scope{own};
    const owned_stream user = make_stream(own);
    const hold busy{user.get(), a_moment};
    check(cu().memset_async(block, 1, mib, user.get()));
    check(cu().mem_free(block));
    EXPECT_EQ(cu().stream_query(user.get()), CUDA_SUCCESS);
  }
  check(cu().ctx_destroy(own));
}

TEST_F(MILLPOND_SUITE, an_opened_handle_tells_of_its_own_block) {
  if (!is_preloaded()) GTEST_SKIP() << "the driver opens no handle of the same process";
  const std::array blocks{take(kib), take(kib)};
  CUipcMemHandle handle{};
  check(cu().ipc_get_mem_handle(&handle, blocks[1]));
  for (const int version : {4010, 11000}) {
    const auto open = reinterpret_cast<PFN_cuIpcOpenMemHandle_v11000>(
        find_entry_point("cuIpcOpenMemHandle", version));
    CUdeviceptr opened = 0;
    check(open(&opened, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
    CUdeviceptr start = 0;
    std::size_t bytes = 0;
    check(MILLPOND_CALL(cuMemGetAddressRange, 3020)(&start, &bytes, opened + 1));
    EXPECT_EQ(std::pair(start, bytes), std::pair(opened, kib));
    check(MILLPOND_CALL(cuIpcCloseMemHandle, 4010)(opened));
    EXPECT_NE(MILLPOND_CALL(cuMemGetAddressRange, 3020)(&start, &bytes, opened), CUDA_SUCCESS);
  }
  for (const CUdeviceptr each : blocks) check(cu().mem_free(each));
}

TEST_F(MILLPOND_SUITE, a_pointer_tells_of_its_own_block) {
  const std::array blocks{take(6 * mib), take(6 * mib), take(70 * mib)};
  for (const CUdeviceptr each : blocks) {
    CUdeviceptr start = 0;
    std::size_t bytes = 0;
    check(MILLPOND_CALL(cuMemGetAddressRange, 3020)(&start, &bytes, each + 5 * mib));
    EXPECT_EQ(start, each);
    EXPECT_EQ(bytes, each == blocks.back() ? 70 * mib : 6 * mib);
    EXPECT_EQ(ask<unsigned>(CU_POINTER_ATTRIBUTE_MEMORY_TYPE, each), CU_MEMORYTYPE_DEVICE);
  }
  for (const CUdeviceptr each : blocks) check(cu().mem_free(each));
}

TEST_F(MILLPOND_SUITE, a_pointer_has_what_mpi_asks_of_it) {
  if (simulated()) GTEST_SKIP() << "the simulator lacks these attributes";
  const CUdeviceptr block = take(6 * mib);
  const auto id = ask<unsigned long long>(CU_POINTER_ATTRIBUTE_BUFFER_ID, block + 1);
  EXPECT_EQ(ask<CUdeviceptr>(CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, block + mib), block);
  EXPECT_EQ(ask<std::size_t>(CU_POINTER_ATTRIBUTE_RANGE_SIZE, block + mib), 6 * mib);
  EXPECT_EQ(ask<CUcontext>(CU_POINTER_ATTRIBUTE_CONTEXT, block), primary_context());
  EXPECT_EQ(ask<unsigned>(CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE, block), 1U);
  const unsigned yes = 1;
  EXPECT_EQ(
      MILLPOND_CALL(cuPointerSetAttribute, 6000)(&yes, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, block),
      CUDA_SUCCESS);
  EXPECT_EQ(ask<unsigned>(CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, block), 1U);
  CUmemGenericAllocationHandle page = 0;
  EXPECT_EQ(MILLPOND_CALL(cuMemRetainAllocationHandle, 11000)(&page, as_pointer(block)),
            CUDA_ERROR_INVALID_VALUE);
  check(cu().mem_free(block));
  const CUdeviceptr next = take(6 * mib);
  EXPECT_NE(ask<unsigned long long>(CU_POINTER_ATTRIBUTE_BUFFER_ID, next), id);
  check(cu().mem_free(next));
}

TEST_F(MILLPOND_SUITE, a_capture_bars_both_calls_unless_the_thread_is_relaxed) {
  const CUdeviceptr older = take(mib);
  CUdeviceptr newer = 0;
  const action allocate = [&] { return cu().mem_alloc(&newer, mib); };
  const action release = [&] { return cu().mem_free(older); };
  EXPECT_EQ(during_capture(allocate), barred);
  EXPECT_EQ(during_capture(release), barred);
  EXPECT_EQ(during_capture(in_mode(relaxed, allocate)), harmless);

  const hold busy{other(), a_moment};
  check(cu().memset_async(older, 1, mib, other()));
  EXPECT_EQ(during_capture(on_other_thread(release), thread_local_mode), harmless);
  EXPECT_EQ(cu().stream_query(other()), CUDA_SUCCESS);
  check(cu().mem_free(newer));

  const CUdeviceptr afterwards = take(mib);
  EXPECT_EQ(served_bytes(), if_preloaded(mib));
  check(cu().mem_free(afterwards));
}

TEST_F(MILLPOND_SUITE, a_graph_has_blocks_of_its_own) {
  const action use_scratch = [&] {
    const CUdeviceptr scratch = take_on(stream(), mib);
    EXPECT_EQ(served_bytes(), 0U);
    check(cu().memset_async(scratch, 1, mib, stream()));
    return cu().mem_free_async(scratch, stream());
  };
  EXPECT_EQ(during_capture(use_scratch), harmless);
}

TEST_F(MILLPOND_SUITE, managed_memory_and_other_contexts_stay_with_the_driver) {
  CUdeviceptr managed = 0;
  check(cu().mem_alloc_managed(&managed, mib, CU_MEM_ATTACH_GLOBAL));
  check(cu().mem_free(managed));

  const std::size_t before = free_memory();
  CUcontext own = new_context();
  {
    const context_scope scope{own};
    take(2 * gib);
    EXPECT_EQ(served_bytes(), 0U);
  }
  check(cu().ctx_destroy(own));
  EXPECT_GT(free_memory() + gib, before);
}

TEST_F(MILLPOND_SUITE, a_forked_child_gets_an_error_and_spares_the_parent) {
  const CUdeviceptr block = take(mib);
  check(cu().memset_async(block, 5, mib, stream()));
  const pid_t child = fork();
  if (child == 0) {
    CUdeviceptr none = 0;
    _exit(cu().mem_free(block) != CUDA_SUCCESS && cu().mem_alloc(&none, 1) != CUDA_SUCCESS ? 0 : 1);
  }
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
  EXPECT_EQ(byte_at(block, stream()), 5);
  check(cu().mem_free(block));
}

// On a GPU an event takes a moment to pass, even on an idle stream.
void let_work_and_events_lag() {
  static std::atomic<int> early_queries{0};
  sim::set_lag(until_awaited);
  sim::set_hook([](std::string_view call) {
    if (call == "cuEventRecord") early_queries = 8;
    if (call == "cuCtxSynchronize") early_queries = 0;
    return call == "cuEventQuery" && early_queries-- > 0 ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS;
  });
}

void reset_and_go_on(int version, const char* settings) {
  setenv("MILLPOND_CONF", settings, 1);
  const auto restart = [version] {
    check(reinterpret_cast<PFN_cuDevicePrimaryCtxReset_v11000>(
        find_entry_point("cuDevicePrimaryCtxReset", version))(0));
    CUcontext context = nullptr;
    check(cu().primary_ctx_retain(&context, 0));
    check(cu().ctx_set_current(context));
  };
  restart();
  const std::size_t before = free_memory();
  if (simulated()) let_work_and_events_lag();
  const CUdeviceptr in_use = take(2 * gib);
  EXPECT_EQ(served_bytes(), if_preloaded(2 * gib));
  check(cu().mem_free_async(take_on(nullptr, mib), nullptr));
  CUstream busy = make_stream().release();
  check(cu().memset_async(in_use, 1, mib, busy));
  restart();
  std::this_thread::sleep_for(a_moment);
  EXPECT_GT(free_memory() + gib, before);
  const CUdeviceptr block = take(mib);
  check(cu().memset_async(block, 9, mib, nullptr));
  EXPECT_EQ(byte_at(block, nullptr), 9);
  check(cu().mem_free(block));
  exit_with_result();
}

// The handler is older than the pool, as a global's destructor is.
void free_at_exit() {
  static CUdeviceptr block = 0;
  check(cu().ctx_set_current(primary_context()));
  std::atexit([] {
    std::size_t bytes = 0;
    check(MILLPOND_CALL(cuMemGetAddressRange, 3020)(nullptr, &bytes, block));
    const owned_stream user = make_stream();
    const hold busy{user.get(), a_moment};
    check(cu().mem_free(block));
    _exit(bytes == 6 * mib && cu().stream_query(user.get()) == CUDA_SUCCESS ? 0 : 1);
  });
  take(6 * mib);
  block = take(6 * mib);
  std::exit(2);
}

TEST(whole_program, a_reset_frees_all_and_the_program_goes_on) {
  if (!have_device()) GTEST_SKIP() << "there is no GPU";
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  // `cudaDeviceReset` calls the first version.
  for (const char* settings :
       {"", "check:on", "release_after:80ms", "check:on,release_after:40ms"}) {
    EXPECT_EXIT(reset_and_go_on(7000, settings), testing::ExitedWithCode(0), "^$") << settings;
  }
  EXPECT_EXIT(reset_and_go_on(11000, ""), testing::ExitedWithCode(0), "^$");
}

TEST(whole_program, a_free_during_the_exit_succeeds) {
  if (!have_device()) GTEST_SKIP() << "there is no GPU";
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(free_at_exit(), testing::ExitedWithCode(0), "^$");
}

}  // namespace
}  // namespace millpond::test
