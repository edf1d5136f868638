#include <gtest/gtest.h>

#include <array>
#include <bitset>
#include <random>
#include <thread>
#include <utility>
#include <vector>

#include "simulator/fixture.hpp"

namespace millpond::test {
namespace {

using checker = simulator_fixture;
using kinds = std::vector<sim::violation_kind>;

const kinds clean;
const kinds unordered{sim::violation_kind::unordered_access};
const kinds bad_access{sim::violation_kind::bad_access};
const kinds early_release{sim::violation_kind::early_release};

/// The violations since the last call.
kinds verdict() {
  kinds found;
  for (const sim::violation& each : sim::violations()) found.push_back(each.kind);
  sim::reset();
  return found;
}

enum class toy_flaw { none, no_wait, trusts_handles };

/// A pool of one block.
class toy_pool {
 public:
  toy_pool(void* block, toy_flaw flaw) : block_{block}, flaw_{flaw} {}

  void use_on(CUstream stream) {
    const bool skip =
        flaw_ == toy_flaw::no_wait || (flaw_ == toy_flaw::trusts_handles && stream == freed_on_);
    if (!skip) check(cu().stream_wait_event(stream, fence_.get(), 0));
    sim::touch(stream, block_, 256);
    check(cu().event_record(fence_.get(), stream));
    freed_on_ = stream;
  }

 private:
  void* block_;
  toy_flaw flaw_;
  owned_event fence_ = make_event();
  CUstream freed_on_ = nullptr;
};

TEST_F(checker, passes_a_pool_that_waits_for_its_fences) {
  toy_pool pool{page().data(), toy_flaw::none};
  for (CUstream stream : {a(), b(), a(), CU_STREAM_LEGACY}) pool.use_on(stream);
  for (int i = 0; i < 3; ++i) pool.use_on(make_stream().get());
  EXPECT_EQ(verdict(), clean);
}

TEST_F(checker, catches_an_unordered_pool_although_the_work_has_ended) {
  toy_pool pool{page().data(), toy_flaw::no_wait};
  pool.use_on(a());
  pool.use_on(a());
  EXPECT_EQ(verdict(), clean);
  pool.use_on(b());
  EXPECT_EQ(verdict(), unordered);
}

TEST_F(checker, catches_a_pool_that_takes_a_reused_handle_for_the_same_stream) {
  toy_pool pool{page().data(), toy_flaw::trusts_handles};
  for (int i = 0; i < 2; ++i) pool.use_on(make_stream().get());
  EXPECT_EQ(verdict(), unordered);
}

TEST_F(checker, sees_through_aliases_byte_by_byte) {
  char* const alias = static_cast<char*>(as_pointer(page().map_alias()));
  sim::touch(a(), page().data() + 100, 100);
  sim::touch(b(), alias, 100);
  sim::touch(b(), alias + 200, 100);
  EXPECT_EQ(verdict(), clean);
  sim::touch(b(), alias + 199, 1);
  EXPECT_EQ(verdict(), unordered);
}

TEST_F(checker, lets_reads_overlap_and_makes_a_write_follow_them_all) {
  for (CUstream stream : {a(), b()}) sim::touch(stream, page().data(), 256, sim::access_kind::read);
  EXPECT_EQ(verdict(), clean);
  write(b());
  EXPECT_EQ(verdict(), unordered);
}

TEST_F(checker, an_event_covers_only_the_work_before_it) {
  const owned_event early = record_event(a());
  write(a());
  check(cu().stream_wait_event(b(), early.get(), 0));
  check(cu().event_synchronize(early.get()));
  write(b());
  EXPECT_EQ(verdict(), unordered);
}

TEST_F(checker, what_the_host_has_seen_complete_comes_before_later_work) {
  write(a());
  check(cu().event_query(record_event(a()).get()));
  write(b());
  check(cu().event_synchronize(record_event(b()).get()));
  write(a());
  check(cu().stream_query(a()));
  write(b());
  check(cu().stream_synchronize(b()));
  write(make_stream().get());
  synchronize();
  write(b());
  EXPECT_EQ(verdict(), clean);
}

TEST_F(checker, a_failed_query_and_another_contexts_wait_teach_the_host_nothing) {
  const sim::gate gate{a()};
  write(a());
  EXPECT_EQ(cu().event_query(record_event(a()).get()), CUDA_ERROR_NOT_READY);
  synchronize(new_context());
  write(b());
  EXPECT_EQ(verdict(), unordered);
}

TEST_F(checker, the_legacy_stream_orders_blocking_streams_only) {
  for (int i = 0; i < 2; ++i) {
    write(make_blocking_stream().get());
    write(CU_STREAM_LEGACY);
    write(CU_STREAM_PER_THREAD);
    write(nullptr);
  }
  EXPECT_EQ(verdict(), clean);
  write(a());
  EXPECT_EQ(verdict(), unordered);
}

TEST_F(checker, per_thread_streams_are_not_ordered_with_each_other) {
  for (int i = 0; i < 2; ++i) std::thread{[&] { write(CU_STREAM_PER_THREAD); }}.join();
  EXPECT_EQ(verdict(), unordered);
}

TEST_F(checker, reports_unmapped_memory_and_mappings_without_rights) {
  sim::touch(a(), page().data(), 2 * mib + 1);
  EXPECT_EQ(verdict(), bad_access);
  check(cu().mem_map(page().address() + 2 * mib, 2 * mib, 0, page().handle(), 0));
  sim::touch(a(), page().data() + 2 * mib, 1);
  EXPECT_EQ(verdict(), bad_access);
  check(cu().mem_unmap(page().address() + 2 * mib, 2 * mib));
}

TEST_F(checker, a_peer_needs_access) {
  const owned_stream peer = make_stream(primary_context(1));
  CUdeviceptr plain = 0;
  check(cu().mem_alloc(&plain, mib));
  for (const CUdeviceptr address : {page().address(), plain}) {
    sim::touch(peer.get(), as_pointer(address), 1);
    EXPECT_EQ(verdict(), bad_access);
  }
  check(grant_access(page().address(), 2 * mib, 1));
  const context_scope scope{primary_context(1)};
  check(cu().ctx_enable_peer_access(primary_context(0), 0));
  write(peer.get());
  sim::touch(peer.get(), as_pointer(plain), 1);
  EXPECT_EQ(verdict(), clean);
  // A free waits for its own device only.
  check(cu().mem_free(plain));
  EXPECT_EQ(verdict(), early_release);
}

TEST_F(checker, an_unmap_must_follow_the_work_of_that_mapping_only) {
  write(a());
  for (const bool through_alias : {false, true}) {
    const CUdeviceptr alias = page().map_alias();
    if (through_alias) sim::touch(a(), as_pointer(alias), 1);
    check(cu().mem_unmap(alias, 2 * mib));
    EXPECT_EQ(verdict(), through_alias ? early_release : clean);
  }
}

TEST_F(checker, reports_dead_handles) {
  CUstream stream = make_stream().get();
  CUevent event = make_event().get();
  EXPECT_EQ(cu().stream_query(stream), CUDA_ERROR_INVALID_HANDLE);
  EXPECT_EQ(cu().event_query(event), CUDA_ERROR_INVALID_HANDLE);
  EXPECT_EQ(verdict(), kinds(2, sim::violation_kind::dead_handle));
}

TEST_F(checker, a_graph_makes_its_accesses_at_each_launch) {
  capture active{a()};
  write(a());
  const owned_executable executable = instantiate(active.end());
  write(b());
  check(cu().graph_launch(executable.get(), b()));
  check(cu().graph_launch(executable.get(), a()));
  EXPECT_EQ(verdict(), clean);
  write(b());
  EXPECT_EQ(verdict(), unordered);
}

TEST_F(checker, branches_of_a_graph_are_ordered_only_where_they_join) {
  for (const bool joined_first : {true, false}) {
    capture active{a()};
    write(a());
    wait_for_stream(b(), a());
    write(b());
    if (joined_first) wait_for_stream(a(), b());
    write(a());
    wait_for_stream(a(), b());
    check(cu().graph_launch(instantiate(active.end()).get(), a()));
    EXPECT_EQ(verdict(), joined_first ? clean : unordered);
  }
}

TEST_F(checker, the_end_of_a_user_object_tells_the_host_that_the_launches_are_complete) {
  capture active{a()};
  write(a());
  owned_graph graph = active.end();
  CUuserObject object = nullptr;
  check(cu().user_object_create(
      &object, nullptr, [](void*) {}, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC));
  check(cu().graph_retain_user_object(graph.get(), object, 1, CU_GRAPH_USER_OBJECT_MOVE));
  check(cu().graph_launch(instantiate(graph).get(), a()));
  graph.reset();
  write(b());
  EXPECT_EQ(verdict(), clean);
}

TEST_F(checker, follows_a_chain_of_many_short_lived_streams) {
  toy_pool pool{page().data(), toy_flaw::none};
  sim::gate gate{a()};
  pool.use_on(a());
  for (int i = 0; i < 50'000; ++i) pool.use_on(make_blocking_stream().get());
  EXPECT_EQ(verdict(), clean);
  const owned_event last = record_event(CU_STREAM_LEGACY);
  EXPECT_EQ(cu().event_query(last.get()), CUDA_ERROR_NOT_READY);
  write(b());
  EXPECT_EQ(verdict(), unordered);
  gate.open();
  EXPECT_EQ(cu().event_query(last.get()), CUDA_SUCCESS);
}

// The reference keeps, for each stream, the set of all accesses that come before its end.
TEST_F(checker, agrees_with_a_plain_transitive_closure) {
  constexpr std::size_t steps = 4096;
  constexpr std::size_t bytes = 24;
  struct lane {
    owned_stream stream = make_stream();
    std::bitset<steps> before;
  };
  std::array<lane, 5> lanes;
  std::bitset<steps> known;
  std::array<std::bitset<steps>, bytes> last_write;
  std::array<std::bitset<steps>, bytes> reads;
  std::mt19937 random{1};
  std::array<int, 2> outcomes{};
  for (std::size_t step = 0; step < steps; ++step) {
    lane& one = lanes[random() % lanes.size()];
    const lane& other = lanes[random() % lanes.size()];
    const auto choice = random() % 20;
    if (choice < 8) {
      sim::order_after(one.stream.get(), other.stream.get());
      one.before |= other.before;
    } else if (choice < 10) {
      one = lane{};
    } else if (choice < 11) {
      check(cu().stream_synchronize(one.stream.get()));
      known |= one.before;
    } else {
      const std::size_t begin = random() % (bytes - 3);
      const std::size_t end = begin + 1 + random() % 4;
      const bool writes = random() % 2 == 0;
      std::bitset<steps> rivals;
      for (std::size_t i = begin; i < end; ++i) {
        rivals |= last_write[i];
        if (writes) rivals |= std::exchange(reads[i], {});
        (writes ? last_write[i].reset() : reads[i]).set(step);
      }
      const bool races = (rivals & ~(one.before | known)).any();
      ++outcomes[races];
      one.before.set(step);
      sim::touch(one.stream.get(), page().data() + begin, end - begin,
                 writes ? sim::access_kind::write : sim::access_kind::read);
      ASSERT_EQ(verdict(), races ? unordered : clean) << "step " << step;
    }
  }
  EXPECT_GT(std::min(outcomes[0], outcomes[1]), 100);
}

TEST_F(checker, a_copy_reads_its_source_and_writes_its_target) {
  const mapped_page target;
  check(cu().memcpy_async(target.address(), page().address(), 256, a()));
  sim::touch(b(), page().data(), 256, sim::access_kind::read);
  EXPECT_EQ(sim::violation_count(), 0U);
  write(b());
  EXPECT_EQ(sim::violation_count(), 1U);
  sim::touch(b(), target.data(), 256, sim::access_kind::read);
  EXPECT_EQ(sim::violation_count(), 2U);
  synchronize();
}

TEST_F(checker, the_cpu_must_know_that_a_copy_has_ended) {
  void* pinned = nullptr;
  check(cu().mem_host_alloc(&pinned, 512, 0));
  check(cu().memcpy_async(page().address(), as_address(pinned), 256, a()));
  sim::host_touch(pinned, 256, sim::access_kind::read);
  sim::host_touch(static_cast<char*>(pinned) + 256, 256);
  EXPECT_EQ(sim::violation_count(), 0U);
  sim::host_touch(pinned, 1);
  EXPECT_EQ(sim::violations().at(0).kind, sim::violation_kind::unordered_access);
  check(cu().stream_synchronize(a()));
  sim::host_touch(pinned, 512);
  EXPECT_EQ(sim::violation_count(), 1U);
  sim::host_touch(page().data(), 1);
  EXPECT_EQ(sim::violations().at(1).kind, sim::violation_kind::bad_access);
  check(cu().mem_free_host(pinned));
}

TEST_F(checker, a_registration_is_counted_and_must_outlast_its_copies) {
  std::vector<char> memory(4 * kib);
  const std::size_t before = sim::pinned_memory().held_bytes;
  check(cu().mem_host_register(memory.data(), memory.size(), 0));
  EXPECT_EQ(sim::pinned_memory().held_bytes, before + 4 * kib);
  EXPECT_EQ(sim::live_objects().registrations, 1U);
  check(cu().memcpy_async(as_address(memory.data()), page().address(), 256, a()));
  EXPECT_EQ(static_cast<unsigned char>(memory[0]), sim::unwritten_byte);
  check(cu().mem_host_unregister(memory.data()));
  EXPECT_EQ(sim::violations().at(0).kind, sim::violation_kind::early_release);
  EXPECT_EQ(sim::pinned_memory().held_bytes, before);
  synchronize();
}

TEST_F(checker, a_block_of_a_driver_pool_exists_in_stream_order) {
  CUmemoryPool pool = nullptr;
  check(cu().device_get_default_mem_pool(&pool, 0));
  CUdeviceptr block = 0;
  check(cu().mem_alloc_from_pool_async(&block, kib, pool, a()));
  sim::touch(b(), as_pointer(block), kib);
  EXPECT_EQ(sim::violation_count(), 1U);
  check(cu().mem_free_async(block, a()));
  EXPECT_EQ(sim::violation_count(), 2U);
  sim::touch(a(), as_pointer(block), kib);
  EXPECT_EQ(sim::violations().at(2).kind, sim::violation_kind::bad_access);
}

}  // namespace
}  // namespace millpond::test
