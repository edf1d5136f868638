// What the library relies on the driver to do. Every test runs on the simulator and on a GPU.

#include <gtest/gtest.h>

#include <atomic>
#include <set>
#include <thread>

#include "driver/fixture.hpp"
#include "driver/hold.hpp"
#include "support/driver.hpp"
#include "support/simulation.hpp"

namespace millpond::test {
namespace {

CUresult query_id(CUstream stream) {
  unsigned long long id = 0;
  return cu().stream_get_id(stream, &id);
}

unsigned long long id_of(CUstream stream) {
  unsigned long long id = 0;
  check(cu().stream_get_id(stream, &id));
  return id;
}

CUstreamCaptureStatus status_of(CUstream stream) {
  CUstreamCaptureStatus status{};
  check(cu().stream_is_capturing(stream, &status));
  return status;
}

TEST_F(MILLPOND_SUITE, pages_come_in_multiples_of_two_mebibytes) {
  const CUmemAllocationProp properties = page_properties();
  std::size_t bytes = 0;
  check(cu().mem_get_granularity(&bytes, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM));
  EXPECT_EQ(bytes, 2 * mib);
  CUmemGenericAllocationHandle handle = 0;
  EXPECT_EQ(cu().mem_create(&handle, 3 * mib, &properties, 0), CUDA_ERROR_INVALID_VALUE);
}

TEST_F(MILLPOND_SUITE, thirty_two_tebibytes_of_addresses_can_be_reserved) {
  CUdeviceptr address = 0;
  ASSERT_EQ(cu().mem_address_reserve(&address, 32 * kib * gib, 0, 0, 0), CUDA_SUCCESS);
  EXPECT_EQ(cu().mem_address_free(address, 32 * kib * gib), CUDA_SUCCESS);
}

TEST_F(MILLPOND_SUITE, pages_map_and_unmap_only_whole) {
  const mapped_page large{4 * mib};
  EXPECT_EQ(cu().mem_map(large.address() + 4 * mib, 2 * mib, 0, large.handle(), 0),
            CUDA_ERROR_NOT_SUPPORTED);
  EXPECT_EQ(cu().mem_unmap(large.address(), 2 * mib), CUDA_ERROR_INVALID_VALUE);
}

TEST_F(MILLPOND_SUITE, pages_of_several_sizes_serve_one_block_and_outlive_their_handles) {
  const CUmemAllocationProp properties = page_properties();
  CUdeviceptr address = 0;
  check(cu().mem_address_reserve(&address, 64 * mib, 0, 0, 0));
  std::size_t mapped = 0;
  for (const std::size_t bytes : {2 * mib, 32 * mib, 6 * mib}) {
    CUmemGenericAllocationHandle handle = 0;
    check(cu().mem_create(&handle, bytes, &properties, 0));
    check(cu().mem_map(address + mapped, bytes, 0, handle, 0));
    EXPECT_EQ(cu().mem_release(handle), CUDA_SUCCESS);
    mapped += bytes;
  }
  EXPECT_NE(grant_access(address, 64 * mib), CUDA_SUCCESS);
  EXPECT_EQ(grant_access(address, mapped), CUDA_SUCCESS);
  EXPECT_EQ(cu().memset_async(address, 1, mapped, stream()), CUDA_SUCCESS);
  EXPECT_EQ(cu().stream_synchronize(stream()), CUDA_SUCCESS);
  EXPECT_EQ(cu().mem_unmap(address, mapped), CUDA_SUCCESS);
  EXPECT_EQ(cu().mem_address_free(address, 64 * mib), CUDA_SUCCESS);
}

TEST_F(MILLPOND_SUITE, a_page_can_be_used_at_two_addresses) {
  const CUdeviceptr alias = page().map_alias();
  EXPECT_EQ(work(stream()), CUDA_SUCCESS);
  EXPECT_EQ(cu().memset_async(alias, 2, 256, stream()), CUDA_SUCCESS);
  EXPECT_EQ(cu().stream_synchronize(stream()), CUDA_SUCCESS);
}

TEST_F(MILLPOND_SUITE, mapping_calls_do_not_wait_for_work) {
  const hold busy{stream()};
  mapped_page{}.map_alias();
  EXPECT_EQ(cu().stream_query(stream()), CUDA_ERROR_NOT_READY);
}

TEST_F(MILLPOND_SUITE, a_plain_free_waits_for_the_device) {
  CUdeviceptr address = 0;
  check(cu().mem_alloc(&address, 64 * mib));
  hold busy{stream()};
  check(work(stream()));
  const std::jthread timer{[&] {
    std::this_thread::sleep_for(std::chrono::milliseconds{100});
    busy.release();
  }};
  check(cu().mem_free(address));
  EXPECT_EQ(cu().stream_query(stream()), CUDA_SUCCESS);
}

TEST_F(MILLPOND_SUITE, running_out_of_memory_does_not_stick) {
  CUdeviceptr address = 0;
  EXPECT_EQ(cu().mem_alloc(&address, mib * gib), CUDA_ERROR_OUT_OF_MEMORY);
  EXPECT_EQ(work(stream()), CUDA_SUCCESS);
  EXPECT_EQ(cu().ctx_synchronize(), CUDA_SUCCESS);
}

TEST_F(MILLPOND_SUITE, stream_handles_are_reused_and_ids_are_not) {
  std::set<CUstream> handles;
  std::set<unsigned long long> ids;
  for (int i = 0; i < 100; ++i) {
    const owned_stream brief = make_stream();
    check(work(brief.get()));
    handles.insert(brief.get());
    ids.insert(id_of(brief.get()));
  }
  EXPECT_LT(handles.size(), 100U);
  EXPECT_EQ(ids.size(), 100U);
}

TEST_F(MILLPOND_SUITE, an_event_outlives_its_stream) {
  owned_stream brief = make_stream();
  hold busy{brief.get()};
  const owned_event event = record_event(brief.get());
  brief.reset();
  EXPECT_EQ(cu().event_query(event.get()), CUDA_ERROR_NOT_READY);
  busy.release();
  EXPECT_EQ(cu().event_synchronize(event.get()), CUDA_SUCCESS);
}

TEST_F(MILLPOND_SUITE, an_unrecorded_event_is_complete) {
  EXPECT_EQ(cu().event_query(make_event().get()), CUDA_SUCCESS);
}

TEST_F(MILLPOND_SUITE, an_event_on_an_idle_stream_is_complete_at_once) {
  EXPECT_EQ(cu().event_query(record_event(stream()).get()), CUDA_SUCCESS);
}

TEST_F(MILLPOND_SUITE, a_wait_survives_the_next_record_and_the_death_of_its_event) {
  const hold busy{stream()};
  owned_event event = record_event(stream());
  check(cu().stream_wait_event(other(), event.get(), 0));
  check(cu().event_record(event.get(), make_stream().get()));
  event.reset();
  EXPECT_EQ(cu().event_query(record_event(other()).get()), CUDA_ERROR_NOT_READY);
}

TEST_F(MILLPOND_SUITE, the_legacy_stream_waits_for_blocking_streams_only) {
  const owned_stream blocking = make_blocking_stream();
  const hold unrelated{stream()};
  check(cu().event_synchronize(record_event(CU_STREAM_LEGACY).get()));
  EXPECT_EQ(cu().stream_query(stream()), CUDA_ERROR_NOT_READY);
  for (CUstream earlier : {blocking.get(), CU_STREAM_PER_THREAD}) {
    hold busy{earlier};
    const owned_event event = record_event(CU_STREAM_LEGACY);
    std::this_thread::sleep_for(std::chrono::milliseconds{20});
    EXPECT_EQ(cu().event_query(event.get()), CUDA_ERROR_NOT_READY);
    busy.release();
    check(cu().event_synchronize(event.get()));
  }
}

TEST_F(MILLPOND_SUITE, each_thread_has_its_own_per_thread_stream) {
  std::set<unsigned long long> per_thread;
  std::set<unsigned long long> legacy;
  const action note = [&] {
    per_thread.insert(id_of(CU_STREAM_PER_THREAD));
    legacy.insert(id_of(CU_STREAM_LEGACY));
    return CUDA_SUCCESS;
  };
  for (const action& visit : {note, note, on_other_thread(note), on_other_thread(note)}) visit();
  EXPECT_EQ(per_thread.size(), 3U);
  EXPECT_EQ(legacy.size(), 1U);
}

TEST_F(MILLPOND_SUITE, without_a_context_only_explicit_streams_answer) {
  std::thread{[&] {
    EXPECT_EQ(current_context(), nullptr);
    EXPECT_EQ(query_id(stream()), CUDA_SUCCESS);
    EXPECT_EQ(status_of(stream()), CU_STREAM_CAPTURE_STATUS_NONE);
    EXPECT_EQ(query_id(CU_STREAM_PER_THREAD), CUDA_ERROR_INVALID_CONTEXT);
    CUevent event = nullptr;
    EXPECT_EQ(cu().event_create(&event, CU_EVENT_DISABLE_TIMING), CUDA_ERROR_INVALID_CONTEXT);
  }}.join();
}

TEST_F(MILLPOND_SUITE, another_context_can_wait_for_an_event_but_not_record_it) {
  CUcontext second = new_context();
  const owned_stream foreign = make_stream(second);
  const owned_event event = record_event(stream());
  CUcontext home = nullptr;
  check(cu().stream_get_ctx(foreign.get(), &home));
  EXPECT_EQ(home, second);
  EXPECT_EQ(cu().event_record(event.get(), foreign.get()), CUDA_ERROR_INVALID_HANDLE);
  EXPECT_EQ(cu().stream_wait_event(foreign.get(), event.get(), 0), CUDA_SUCCESS);
}

TEST_F(MILLPOND_SUITE, asking_a_capturing_stream_for_its_id_ruins_the_capture) {
  const action ask = [&] { return query_id(stream()); };
  EXPECT_EQ(during_capture(ask), barred);
  EXPECT_EQ(during_capture(in_mode(relaxed, ask)), barred);
}

TEST_F(MILLPOND_SUITE, a_capturing_stream_tells_its_context) {
  CUcontext home = nullptr;
  EXPECT_EQ(during_capture([&] { return cu().stream_get_ctx(stream(), &home); }), harmless);
  EXPECT_EQ(home, primary_context());
}

TEST_F(MILLPOND_SUITE, a_capture_leaves_other_streams_usable) {
  const owned_event event = make_event();
  EXPECT_EQ(during_capture([&] { return query_id(other()); }), harmless);
  EXPECT_EQ(during_capture([&] { return cu().event_record(event.get(), other()); }), harmless);
  EXPECT_EQ(during_capture([&] { return cu().event_record(event.get(), CU_STREAM_LEGACY); }),
            harmless);
}

TEST_F(MILLPOND_SUITE, unsafe_calls_need_relaxed_mode_during_a_capture) {
  const owned_event event = record_event(other());
  const action query = [&] { return cu().event_query(event.get()); };
  const action wait = [&] { return cu().event_synchronize(event.get()); };
  const action allocate_and_free = [] {
    CUdeviceptr address = 0;
    const CUresult result = cu().mem_alloc(&address, 4 * mib);
    return result != CUDA_SUCCESS ? result : cu().mem_free(address);
  };
  check(wait());
  for (const action& unsafe : {query, wait, allocate_and_free}) {
    EXPECT_EQ(during_capture(unsafe), barred);
    EXPECT_EQ(during_capture(unsafe, thread_local_mode), barred);
    EXPECT_EQ(during_capture(on_other_thread(unsafe)), barred);
    EXPECT_EQ(during_capture(unsafe, relaxed), harmless);
    EXPECT_EQ(during_capture(in_mode(relaxed, unsafe)), harmless);
    EXPECT_EQ(during_capture(on_other_thread(unsafe), thread_local_mode), harmless);
    EXPECT_EQ(during_capture(on_other_thread(in_mode(thread_local_mode, unsafe))), harmless);
  }
}

TEST_F(MILLPOND_SUITE, an_event_from_before_the_capture_can_be_queried_in_relaxed_mode) {
  const owned_event event = record_event(stream());
  synchronize();
  const action query = [&] { return cu().event_query(event.get()); };
  const action wait = [&] { return cu().event_synchronize(event.get()); };
  for (const action& body : {query, wait}) {
    EXPECT_EQ(during_capture(in_mode(relaxed, body)), harmless);
    EXPECT_EQ(during_capture(on_other_thread(in_mode(relaxed, body))), harmless);
  }
}

TEST_F(MILLPOND_SUITE, housekeeping_in_relaxed_mode_leaves_a_capture_valid) {
  const action housekeeping = in_mode(relaxed, [&] {
    CUdeviceptr address = 0;
    check(cu().mem_alloc(&address, 4 * mib));
    check(cu().mem_free(address));
    std::size_t free_bytes = 0;
    std::size_t total_bytes = 0;
    check(cu().mem_get_info(&free_bytes, &total_bytes));
    CUcontext home = nullptr;
    check(cu().stream_get_ctx(stream(), &home));
    const owned_stream brief = make_stream(primary_context());
    const owned_event event = record_event(CU_STREAM_LEGACY);
    return query_id(CU_STREAM_LEGACY);
  });
  EXPECT_EQ(during_capture(housekeeping), harmless);
  EXPECT_EQ(during_capture(on_other_thread(housekeeping)), harmless);
}

TEST_F(MILLPOND_SUITE, a_captured_event_cannot_be_queried) {
  const action query = [&] { return cu().event_query(record_event(stream()).get()); };
  EXPECT_EQ(during_capture(in_mode(relaxed, query)), ruins(CUDA_ERROR_CAPTURED_EVENT));
}

TEST_F(MILLPOND_SUITE, a_capture_cannot_wait_for_outside_work) {
  check(work(other()));
  const owned_event event = record_event(other());
  const action wait = [&] { return cu().stream_wait_event(stream(), event.get(), 0); };
  EXPECT_EQ(during_capture(wait), ruins(CUDA_ERROR_STREAM_CAPTURE_ISOLATION));
  EXPECT_EQ(during_capture(in_mode(relaxed, wait)), ruins(CUDA_ERROR_STREAM_CAPTURE_ISOLATION));
}

TEST_F(MILLPOND_SUITE, synchronizing_the_context_ruins_captures_in_any_mode) {
  const action wait = [] { return cu().ctx_synchronize(); };
  EXPECT_EQ(during_capture(in_mode(relaxed, wait)), barred);
  EXPECT_EQ(during_capture(on_other_thread(in_mode(relaxed, wait)), thread_local_mode), barred);
}

TEST_F(MILLPOND_SUITE, mapping_calls_are_safe_during_a_capture) {
  const action map = [] {
    mapped_page{}.map_alias();
    std::size_t free_bytes = 0;
    std::size_t total_bytes = 0;
    return cu().mem_get_info(&free_bytes, &total_bytes);
  };
  EXPECT_EQ(during_capture(map), harmless);
}

TEST_F(MILLPOND_SUITE, the_legacy_stream_is_barred_while_a_blocking_stream_captures) {
  const owned_stream blocking = make_blocking_stream();
  const owned_event event = make_event();
  CUstreamCaptureStatus status{};
  const action ask = [&] { return cu().stream_is_capturing(CU_STREAM_LEGACY, &status); };
  const action record = [&] { return cu().event_record(event.get(), CU_STREAM_LEGACY); };
  EXPECT_EQ(during_capture(ask, global, blocking.get()),
            outcome(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, CUDA_SUCCESS));
  EXPECT_EQ(during_capture(in_mode(relaxed, record), global, blocking.get()),
            ruins(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT));
}

TEST_F(MILLPOND_SUITE, a_ruined_capture_says_so_and_takes_no_work) {
  const capture active{stream()};
  EXPECT_EQ(status_of(stream()), CU_STREAM_CAPTURE_STATUS_ACTIVE);
  EXPECT_NE(query_id(stream()), CUDA_SUCCESS);
  EXPECT_EQ(status_of(stream()), CU_STREAM_CAPTURE_STATUS_INVALIDATED);
  EXPECT_EQ(work(stream()), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);

  CUstreamCaptureStatus status{};
  cuuint64_t id = 0;
  CUgraph graph = nullptr;
  check(cu().stream_get_capture_info(stream(), &status, &id, &graph, nullptr, nullptr));
  EXPECT_EQ(status, CU_STREAM_CAPTURE_STATUS_INVALIDATED);
  EXPECT_EQ(id, 0U);
  EXPECT_EQ(graph, nullptr);
}

TEST_F(MILLPOND_SUITE, a_forked_stream_may_die_in_a_capture_and_its_handle_comes_back) {
  const action fork_and_destroy = [&] {
    owned_stream branch = make_stream();
    CUstream handle = branch.get();
    wait_for_stream(handle, stream());
    check(work(handle));
    wait_for_stream(stream(), handle);
    const CUresult result = cu().stream_destroy(branch.release());
    const owned_stream next = make_stream();
    EXPECT_EQ(next.get(), handle);
    EXPECT_EQ(status_of(next.get()), CU_STREAM_CAPTURE_STATUS_NONE);
    return result;
  };
  EXPECT_EQ(during_capture(in_mode(relaxed, fork_and_destroy)), harmless);
}

TEST_F(MILLPOND_SUITE, a_stream_joins_a_capture_through_an_event_and_must_be_joined_back) {
  const auto capture_id = [](CUstream of) {
    CUstreamCaptureStatus status{};
    cuuint64_t id = 0;
    check(cu().stream_get_capture_info(of, &status, &id, nullptr, nullptr, nullptr));
    return id;
  };
  const action fork = [&] {
    wait_for_stream(other(), stream());
    EXPECT_EQ(status_of(other()), CU_STREAM_CAPTURE_STATUS_ACTIVE);
    EXPECT_EQ(capture_id(other()), capture_id(stream()));
    return work(other());
  };
  const action fork_and_join = [&] {
    const CUresult result = fork();
    wait_for_stream(stream(), other());
    return result;
  };
  EXPECT_EQ(during_capture(fork_and_join), harmless);
  EXPECT_EQ(status_of(other()), CU_STREAM_CAPTURE_STATUS_NONE);
  EXPECT_EQ(during_capture(fork), outcome(CUDA_SUCCESS, CUDA_ERROR_STREAM_CAPTURE_UNJOINED));
}

TEST_F(MILLPOND_SUITE, a_user_object_outlasts_its_graph_executable_and_launches) {
  static std::atomic<bool> released;
  released = false;
  const auto released_soon = [] {
    std::this_thread::sleep_for(std::chrono::milliseconds{50});
    return released.load();
  };
  capture active{stream()};
  CUstreamCaptureStatus status{};
  CUgraph growing = nullptr;
  check(cu().stream_get_capture_info(stream(), &status, nullptr, &growing, nullptr, nullptr));
  CUuserObject object = nullptr;
  check(cu().user_object_create(
      &object, nullptr, [](void*) { released = true; }, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC));
  check(cu().graph_retain_user_object(growing, object, 1, CU_GRAPH_USER_OBJECT_MOVE));
  check(work(stream()));
  owned_executable executable = instantiate(active.end());
  EXPECT_FALSE(released_soon());

  hold busy{stream()};
  check(cu().graph_launch(executable.get(), stream()));
  executable.reset();
  EXPECT_FALSE(released_soon());

  busy.release();
  check(cu().stream_synchronize(stream()));
  EXPECT_TRUE(eventually([] { return released.load(); }));
}

}  // namespace
}  // namespace millpond::test
