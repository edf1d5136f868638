#include <gmock/gmock.h>

#include <algorithm>
#include <utility>

#include "pool/capped_upstream.hpp"
#include "pool/fixture.hpp"

namespace millpond::test {
namespace {

using std::chrono::steady_clock;

/// Allocates, writes and frees.
void* use_once(any_resource<> pool, stream_ref stream, std::size_t bytes) {
  const block used{pool.allocate(stream, bytes), bytes};
  write(stream, used);
  pool.deallocate(stream, used.pointer, bytes);
  return used.pointer;
}

std::string refusal_of(const caching_pool<>& pool, std::size_t bytes) {
  return thrown<out_of_memory>([&] { use_once(pool, make_stream(), bytes); });
}

/// Work ends only when it is waited for.
class caching : public pool_test {
 protected:
  void SetUp() override {
    pool_test::SetUp();
    sim::set_lag(until_awaited);
  }
};

TEST_F(caching, idle_chunks_go_back_wherever_the_limit_is) {
  const owned_stream stream = make_stream();
  for (caching_pool<> pool :
       {caching_pool{capped_upstream{gib}}, caching_pool{limit_adaptor{cuda_resource{}, gib}},
        caching_pool{cuda_resource{}, {.limit = gib, .device = {}}}}) {
    use_once(pool, stream, 512 * mib);
    use_once(pool, stream, 768 * mib);
    EXPECT_NE(refusal_of(pool, gib + 1), "");
    use_once(pool, stream, gib);
    EXPECT_EQ(pool.release(), gib);
  }
  EXPECT_EQ(sim::memory().peak_held_bytes, gib);
}

TEST_F(caching, makes_a_synchronous_upstream_stream_ordered_with_no_host_wait) {
  const owned_stream first = make_stream();
  const owned_stream second = make_stream();
  const capped_upstream upstream{4 * mib};
  const caching_pool pool{upstream};
  void* const only = use_once(pool, first, 4 * mib);
  const yielding_gate gate{first.get()};
  for (int round = 0; round < 20; ++round) {
    EXPECT_EQ(use_once(pool, round % 3 == 0 ? second : first, 4 * mib), only);
  }
  EXPECT_FALSE(gate.host_waited());
  EXPECT_EQ(std::ranges::count(upstream->calls, 'a'), 1);
}

TEST_F(caching, a_refusal_is_retried_once_the_work_on_the_idle_chunk_has_ended) {
  const owned_stream stream = make_stream();
  const capped_upstream upstream{100 * mib};
  caching_pool pool{upstream};
  const yielding_gate gate{stream.get()};
  use_once(pool, stream, 60 * mib);
  upstream->on_deallocate = [&] { EXPECT_TRUE(gate.host_waited()); };
  EXPECT_EQ(refusal_of(pool, 80 * mib), "");
  EXPECT_THAT(upstream->calls, testing::MatchesRegex("ar+fa"));
  pool.release();
}

TEST_F(caching, release_returns_each_idle_chunk_as_it_came_after_its_work) {
  const owned_stream stream = make_stream();
  const capped_upstream upstream{gib};
  caching_pool pool{upstream};
  void* const kept = pool.allocate(stream, 16 * mib);
  const yielding_gate gate{stream.get()};
  upstream->on_deallocate = [&] { EXPECT_TRUE(gate.host_waited()); };
  use_once(pool, stream, 1000);
  use_once(pool, stream, 33 * mib + 1);
  const std::size_t held = upstream->held_bytes;
  EXPECT_EQ(pool.usage().held_bytes, held);
  EXPECT_EQ(pool.trim(held), 0U);
  EXPECT_EQ(pool.release(), held - 16 * mib);
  pool.deallocate(stream, kept, 16 * mib);
  EXPECT_EQ(pool.release(), 16 * mib);
  EXPECT_EQ(upstream->calls, "aaafff");
}

TEST_F(caching, the_error_quotes_the_upstream_that_refused) {
  caching_pool pool{capped_upstream{mib}};
  try {
    use_once(pool, {}, 2 * mib);
    ADD_FAILURE() << "The request was met";
  } catch (const out_of_memory& error) {
    EXPECT_EQ(error.reason(), out_of_memory_reason::upstream);
    EXPECT_EQ(error.figures().upstream_message, std::bad_alloc{}.what());
  }
  // Less than a usual chunk is still had.
  EXPECT_EQ(refusal_of(pool, mib), "");
}

TEST_F(caching, another_exception_of_the_upstream_passes_through_and_costs_no_room) {
  const capped_upstream upstream{gib};
  const caching_pool pool{upstream, {.limit = 64 * mib, .device = {}}};
  int calls = 0;
  upstream->on_allocate = [&] {
    if (++calls == 1) throw std::domain_error{"broken"};
  };
  EXPECT_EQ(thrown<std::domain_error>([&] { use_once(pool, {}, 64 * mib); }), "broken");
  EXPECT_EQ(calls, 1);
  EXPECT_EQ(pool.usage().held_bytes, 0U);
  EXPECT_EQ(refusal_of(pool, 64 * mib), "");
}

TEST_F(caching, the_upstream_may_call_the_pool) {
  const owned_stream stream = make_stream();
  const capped_upstream upstream{100 * mib};
  caching_pool pool{upstream};
  void* spare = pool.allocate(stream, 60 * mib);
  upstream->on_allocate = [&] {
    pool.deallocate(stream, std::exchange(spare, nullptr), 60 * mib);
    pool.release();
  };
  upstream->on_deallocate = [&] { EXPECT_EQ(pool.usage().live_blocks, 0U); };
  use_once(pool, stream, 80 * mib);
  pool.release();
  EXPECT_EQ(upstream->calls, "afaf");
}

TEST_F(caching, the_upstreams_device_is_current_in_its_calls_and_only_there) {
  const device_id second{1};
  const capped_upstream upstream{gib, second};
  std::vector<CUcontext> seen;
  upstream->on_allocate = upstream->on_deallocate = [&] { seen.push_back(current_context()); };
  const context_scope current{primary_context(0)};
  caching_pool pool{upstream, {.limit = {}, .device = second}};
  use_once(pool, make_stream(primary_context(1)), mib);
  pool.release();
  EXPECT_EQ(seen, std::vector(2, primary_context(1)));
  EXPECT_EQ(current_context(), primary_context(0));
  EXPECT_EQ(caching_pool{cuda_resource{second}}.device(), second);
  EXPECT_EQ(caching_pool{upstream}.device(), device_id{0});
  EXPECT_THROW((caching_pool{cuda_resource{}, {.limit = {}, .device = second}}),
               std::invalid_argument);
}

TEST_F(caching, memory_that_the_host_can_reach_is_reused_only_after_its_work) {
  using resource = any_resource<memory_access::host_and_device>;
  const owned_stream stream = make_stream();
  for (const resource& upstream : {resource{pinned_resource{}}, resource{managed_resource{}}}) {
    caching_pool pool{upstream, {.limit = 4 * mib, .device = {}}};
    for (int round = 0; round < 600; ++round) {
      const block used{pool.allocate(stream, mib), mib};
      sim::host_touch(used.pointer, mib);
      write(stream, used);
      pool.deallocate(stream, used.pointer, mib);
    }
    EXPECT_EQ(pool.release(), 4 * mib);
  }
  EXPECT_EQ(caching_pool{pinned_resource{}}.device(), std::nullopt);
}

/// Makes no call into the library or the driver.
struct plain_host_memory : synchronous_resource_base<plain_host_memory, memory_access::host> {
  void* do_allocate_sync(std::size_t bytes, std::size_t alignment) {
    return operator new (bytes, std::align_val_t{alignment});
  }
  void do_deallocate_sync(void* chunk, std::size_t /*bytes*/, std::size_t alignment) noexcept {
    operator delete (chunk, std::align_val_t{alignment});
  }
  friend bool operator==(plain_host_memory /*a*/, plain_host_memory /*b*/) noexcept { return true; }
};

TEST_F(caching, over_host_memory_may_be_the_first_use_of_the_library) {
  in_fresh_process([] {
    caching_pool pool{plain_host_memory{}};
    pool.deallocate_sync(pool.allocate_sync(mib), mib);
    EXPECT_GE(pool.release(), mib);
  });
}

TEST_F(caching, threads_that_are_all_refused_do_not_keep_each_other_trying) {
  constexpr int threads = 8;
  constexpr int far_too_many = 2000;
  const capped_upstream upstream{0};
  const caching_pool pool{upstream};
  std::atomic<int> calls{0};
  upstream->on_allocate = [&] {
    if (++calls < far_too_many) std::this_thread::sleep_for(std::chrono::milliseconds{1});
  };
  std::vector<std::future<std::string>> refusals(threads);
  for (auto& each : refusals) each = std::async(std::launch::async, refusal_of, pool, 64 * mib);
  for (auto& each : refusals) EXPECT_NE(each.get(), "");
  EXPECT_LT(calls, threads * 32);
}

// As when the caller holds an interpreter's lock, which the upstream needs too.
TEST_F(caching, a_request_does_not_wait_for_ever_for_an_upstream_call_that_waits_for_it) {
  const capped_upstream upstream{0};
  const caching_pool pool{upstream};
  std::recursive_timed_mutex interpreter;
  std::atomic<bool> entered{false};
  upstream->on_allocate = [&] {
    entered = true;
    const std::unique_lock lock{interpreter, patience};
  };
  std::unique_lock lock{interpreter};
  auto other = std::async(std::launch::async, refusal_of, pool, 4 * mib);
  EXPECT_TRUE(eventually([&] { return entered.load(); }));
  const auto start = steady_clock::now();
  EXPECT_NE(refusal_of(pool, 4 * mib), "");
  const std::chrono::duration<double> waited = steady_clock::now() - start;
  EXPECT_LT(waited.count(), 3.5);
  lock.unlock();
  EXPECT_NE(other.get(), "");
}

}  // namespace
}  // namespace millpond::test
