// What the plain resources and the standard-library forms do beyond the conformance suite.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdint>
#include <limits>
#include <list>
#include <stdexcept>
#include <type_traits>
#include <vector>

#include <millpond/any_resource.hpp>
#include <millpond/async_resource.hpp>
#include <millpond/callback_resource.hpp>
#include <millpond/cuda_resource.hpp>
#include <millpond/device_pool.hpp>
#include <millpond/host_allocator.hpp>
#include <millpond/managed_resource.hpp>
#include <millpond/pinned_pool.hpp>
#include <millpond/pmr_resource.hpp>

#include "support/driver.hpp"
#include "support/reports.hpp"
#include "support/simulation.hpp"

namespace millpond::test {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr device_id first{0};
constexpr device_id second{1};
constexpr device_id bare{2};

static_assert(std::is_empty_v<pinned_resource>);
static_assert(pinned_resource::DEFAULT_ALIGNMENT == 256);
static_assert(pinned_resource::HOST_ACCESSIBLE && pinned_resource::DEVICE_ACCESSIBLE);
static_assert(!detail::is_stream_ordered<pinned_resource>);
static_assert(managed_resource::HOST_ACCESSIBLE && !cuda_resource::HOST_ACCESSIBLE);
// The pool's forms can't be made without a stream.
static_assert(!std::is_constructible_v<host_allocator<int, pinned_pool>, pinned_pool>);
static_assert(!std::is_default_constructible_v<pmr_resource<pinned_pool>>);

template <class Resource>
out_of_memory failure_of(Resource resource, std::size_t bytes) {
  try {
    resource.deallocate_sync(resource.allocate_sync(bytes), bytes);
  } catch (const out_of_memory& error) {
    return error;
  }
  throw std::logic_error{"the request was met"};
}

/// Three devices, the last with no optional feature. No context is current, and work ends only
/// when the host waits for it.
class plain : public testing::Test {
 protected:
  void SetUp() override {
    sim::configure({{.total_bytes = gib},
                    {.total_bytes = gib},
                    {.memory_pools = false, .managed_memory = false}});
    sim::reset();
    sim::set_lag(until_awaited);
    stream_ = make_stream();
  }
  void TearDown() override {
    EXPECT_EQ(violation_text(), "");
    EXPECT_EQ(reports_.take_text(), "");
  }

  [[nodiscard]] CUstream stream() const { return stream_.get(); }
  [[nodiscard]] bool idle() const { return cu().stream_query(stream()) == CUDA_SUCCESS; }
  std::string take_reports() { return reports_.take_text(); }

 private:
  report_log reports_;
  owned_stream stream_;
};

TEST_F(plain, memory_is_on_the_resources_device_whichever_is_current) {
  const context_scope scope{primary_context(1)};
  EXPECT_EQ(cuda_resource{}.device(), second);
  EXPECT_NE(cuda_resource{}, cuda_resource{first});
  for (any_resource<> resource :
       std::vector<any_resource<>>{cuda_resource{first}, async_resource{first}}) {
    void* const block = resource.allocate(stream_ref::legacy(), mib);
    EXPECT_EQ(sim::resolve(block, mib).at(0).device, 0);
    sim::touch({nullptr, 0}, block, mib);
    resource.deallocate(stream_ref::legacy(), block, mib);
  }
}

TEST_F(plain, a_missing_feature_fails_at_construction_and_names_an_alternative) {
  const auto names_the_pool = ThrowsMessage<std::invalid_argument>(HasSubstr("device_pool"));
  EXPECT_THAT([] { return async_resource{bare}; }, names_the_pool);
  EXPECT_THAT([] { return async_resource::borrow(bare); }, names_the_pool);
  EXPECT_THAT([] { return managed_resource{bare}; }, names_the_pool);
  EXPECT_THROW(cuda_resource{device_id{3}}, std::invalid_argument);
  EXPECT_THROW(static_cast<void>(async_resource::borrow(first, nullptr)), std::invalid_argument);
}

TEST_F(plain, out_of_memory_has_the_figures_and_the_drivers_words) {
  sim::set_foreign_bytes(gib - sim::memory(1).held_bytes - 8 * mib, 1);
  for (const out_of_memory& error :
       {failure_of(cuda_resource{second}, 9 * mib), failure_of(async_resource{second}, 9 * mib)}) {
    EXPECT_EQ(error.reason(), out_of_memory_reason::device_full);
    EXPECT_EQ(error.figures().requested_bytes, 9 * mib);
    EXPECT_EQ(error.figures().device, second);
    EXPECT_EQ(error.figures().device_free_bytes, 8 * mib);
    EXPECT_THAT(error.what(), HasSubstr("CUDA_ERROR_OUT_OF_MEMORY"));
  }
  sim::set_pinned_limit(mib);
  EXPECT_EQ(failure_of(pinned_resource{}, 2 * mib).figures().device, std::nullopt);
}

TEST_F(plain, a_block_of_another_resource_is_refused) {
  cuda_resource owner{first};
  void* const block = owner.allocate_sync(mib);
  cuda_resource{second}.deallocate_sync(block, mib);
  EXPECT_THAT(take_reports(), HasSubstr("not a live block"));
  managed_resource{first}.deallocate_sync(block, mib);
  EXPECT_THAT(take_reports(), HasSubstr("not a live block"));
  cuda_resource{first}.deallocate_sync(block, mib);
  EXPECT_TRUE(sim::resolve(block, mib).empty());
}

TEST_F(plain, a_free_waits_for_a_stream_of_another_device) {
  managed_resource resource{second};
  void* const block = resource.allocate(stream(), mib);
  sim::touch(stream(), block, mib);
  resource.deallocate(stream(), block, mib);
  EXPECT_TRUE(idle());
}

TEST_F(plain, a_block_freed_in_a_capture_goes_back_once_the_graph_is_gone) {
  cuda_resource resource{first};
  const auto another_call = [&] { resource.deallocate_sync(resource.allocate_sync(1), 1); };
  const std::size_t before = sim::memory().held_bytes;
  void* const block = resource.allocate(stream(), 8 * mib);
  capture active{stream()};
  sim::touch(stream(), block, 8 * mib);
  resource.deallocate(stream(), block, 8 * mib);
  owned_executable graph = instantiate(active.end());
  another_call();
  check(cu().graph_launch(graph.get(), stream()));
  graph.reset();
  EXPECT_EQ(sim::memory().held_bytes, before + 8 * mib);
  another_call();
  EXPECT_EQ(sim::memory().held_bytes, before);
}

TEST_F(plain, the_async_resource_never_waits_and_keeps_memory_until_trim) {
  const std::size_t before = sim::memory().held_bytes;
  async_resource resource{first};
  resource.deallocate(stream(), resource.allocate(stream(), 8 * mib), 8 * mib);
  EXPECT_FALSE(idle());
  synchronize();
  EXPECT_EQ(sim::memory().held_bytes, before + 8 * mib);
  resource.trim();
  EXPECT_EQ(sim::memory().held_bytes, before);

  async_resource frugal{first, {.release_threshold = 2 * mib}};
  frugal.deallocate(stream(), frugal.allocate(stream(), 8 * mib), 8 * mib);
  synchronize();
  EXPECT_EQ(sim::memory().held_bytes, before + 2 * mib);
}

TEST_F(plain, the_drivers_pool_is_destroyed_only_once_it_holds_nothing) {
  const std::size_t before = sim::memory().held_bytes;
  void* const block = async_resource{first}.allocate(stream(), mib);
  EXPECT_EQ(sim::call_count("cuMemPoolDestroy"), 0U);
  check(cu().mem_free_async(as_address(block), stream()));
  synchronize();
  EXPECT_EQ(sim::memory().held_bytes, before);
  std::ignore = async_resource{first};
  EXPECT_EQ(sim::call_count("cuMemPoolDestroy"), 2U);
}

TEST_F(plain, a_borrowed_pool_is_shared_and_left_alive) {
  async_resource owner{first};
  void* const block = async_resource::borrow(first, owner.pool_handle()).allocate(stream(), mib);
  EXPECT_EQ(sim::call_count("cuMemPoolDestroy"), 0U);
  EXPECT_EQ(async_resource::borrow(first, owner.pool_handle()), owner);
  EXPECT_NE(async_resource::borrow(first), owner);
  owner.deallocate(stream(), block, mib);
}

TEST_F(plain, the_async_resource_refuses_what_would_ruin_a_capture) {
  async_resource resource{first};
  const owned_stream blocking = make_blocking_stream();
  void* const block = resource.allocate_sync(mib);
  capture active{blocking.get()};
  resource.deallocate(blocking.get(), block, mib);
  EXPECT_THAT(take_reports(), HasSubstr("the block is kept"));
  resource.deallocate_sync(block, mib);
  EXPECT_THAT(take_reports(), HasSubstr("legacy stream"));
  EXPECT_THROW(static_cast<void>(resource.allocate_sync(mib)), cuda_error);
  EXPECT_EQ(active.abandon(), CUDA_SUCCESS);
  resource.deallocate_sync(block, mib);
  EXPECT_TRUE(sim::resolve(block, mib).empty());
}

TEST_F(plain, callbacks_run_with_their_device_current_and_may_call_cuda_malloc_in_a_capture) {
  const auto allocate = [&](stream_ref given, std::size_t bytes) {
    EXPECT_EQ(given, stream());
    CUdeviceptr address = 0;
    check(cu().mem_alloc(&address, bytes));
    return as_pointer(address);
  };
  const auto deallocate = [](stream_ref, void* block, std::size_t) {
    EXPECT_EQ(current_device(), second);
    check(cu().mem_free(as_address(block)));
  };
  callback_resource resource{allocate, deallocate, second};
  capture active{stream()};
  void* const block = resource.allocate(stream(), mib);
  EXPECT_EQ(sim::resolve(block, mib).at(0).device, 1);
  resource.deallocate(stream(), block, mib);
  EXPECT_EQ(active.abandon(), CUDA_SUCCESS);
  EXPECT_EQ(current_context(), nullptr);
}

TEST_F(plain, failures_of_callbacks_arrive_in_the_librarys_terms) {
  alignas(256) static char memory[256];
  const auto allocate = [](stream_ref, std::size_t bytes) -> void* {
    if (bytes == 2) throw std::bad_alloc{};
    if (bytes == 3) throw std::domain_error{"three"};
    return bytes == 1 ? nullptr : memory;
  };
  const auto deallocate = [](stream_ref, void*, std::size_t) { throw std::runtime_error{"oops"}; };
  callback_resource<memory_access::host> resource{allocate, deallocate};
  EXPECT_EQ(resource.device(), std::nullopt);
  EXPECT_EQ(failure_of(resource, 1).reason(), out_of_memory_reason::upstream);
  EXPECT_EQ(failure_of(resource, 2).figures().requested_bytes, 2U);
  EXPECT_THROW(static_cast<void>(resource.allocate_sync(3)), std::domain_error);
  resource.deallocate_sync(resource.allocate_sync(4), 4);
  EXPECT_THAT(take_reports(), HasSubstr("oops"));
  EXPECT_THROW((callback_resource{allocate, nullptr}), std::invalid_argument);
}

TEST_F(plain, any_pinned_resource_frees_a_block_and_waits_for_the_device) {
  const std::size_t before = sim::pinned_memory().held_bytes;
  void* const block = pinned_resource{}.allocate(1000, 256);
  EXPECT_EQ(sim::pinned_memory().held_bytes, before + 1000);
  sim::touch(stream(), block, 1000);
  const context_scope scope{primary_context(1)};
  pinned_resource{}.deallocate(block, 1000, 256);
  EXPECT_TRUE(idle());
  EXPECT_EQ(sim::pinned_memory().held_bytes, before);
  EXPECT_EQ(pinned_resource{}, pinned_resource{});
}

TEST_F(plain, standard_containers_live_in_pinned_memory) {
  struct alignas(8192) wide {
    int value = 0;
  };
  const std::size_t before = sim::live_objects().host_allocations;
  {
    std::vector<wide, host_allocator<wide>> values(3);
    EXPECT_EQ(as_address(values.data()) % alignof(wide), 0U);
    const std::list<int, host_allocator<int>> nodes{{1, 2}, values.get_allocator()};
    pmr_resource pinned;
    const std::pmr::vector<int> numbers{{1, 2, 3}, &pinned};
    EXPECT_EQ(sim::live_objects().host_allocations, before + 4);
    EXPECT_EQ(sim::resolve(numbers.data(), 12).size(), 1U);
    EXPECT_TRUE(pinned == pmr_resource{pinned_resource{}});
    EXPECT_FALSE(pinned == *std::pmr::new_delete_resource());
  }
  EXPECT_EQ(sim::live_objects().host_allocations, before);
}

TEST_F(plain, the_standard_forms_give_zero_bytes_an_address_and_never_wrap) {
  pmr_resource pinned;
  void* const empty = pinned.allocate(0);
  EXPECT_EQ(sim::resolve(empty, 1).size(), 1U);
  pinned.deallocate(empty, 0);
  constexpr std::size_t wraps = std::numeric_limits<std::size_t>::max() / 8 + 2;
  EXPECT_THROW(static_cast<void>(host_allocator<double>{}.allocate(wraps)),
               std::bad_array_new_length);
}

TEST_F(plain, a_bound_container_may_die_while_its_copy_is_queued) {
  const pinned_pool pool;
  const mapped_page device;
  const context_scope scope;
  pmr_resource bound{pool, stream()};
  using allocator = host_allocator<char, pinned_pool>;
  sim::gate gate{stream()};
  for (const char value : {'a', 'b'}) {
    const std::vector<char, allocator> plain_form(4 * kib, value, allocator{pool, stream()});
    const std::pmr::vector<char> pmr_form(4 * kib, value, &bound);
    const CUdeviceptr target = device.address() + (value == 'a' ? 0 : 2);
    check(cu().memcpy_async(target, as_address(plain_form.data()), 1, stream()));
    check(cu().memcpy_async(target + 1, as_address(pmr_form.data()), 1, stream()));
  }
  gate.open();
  std::string seen(4, ' ');
  check(cu().memcpy_async(as_address(seen.data()), device.address(), 4, stream()));
  EXPECT_EQ(seen, "aabb");
}

TEST_F(plain, a_bound_allocator_keeps_its_meaning_of_the_default_streams) {
  using allocator = host_allocator<char, pinned_pool>;
  for (const stream_ref handle : {stream_ref::legacy(), stream_ref::per_thread()}) {
    const pinned_pool pool{pinned_pool_options{4 * kib}};
    const context_scope made_under{primary_context(second.value())};
    allocator bound{pool, handle};
    char* const block = bound.allocate(4 * kib);
    sim::touch({handle.get(), second.value()}, block, 4 * kib, sim::access_kind::read);

    const context_scope elsewhere{primary_context(first.value())};
    EXPECT_TRUE(bound != allocator(pool, handle));
    bound.deallocate(block, 4 * kib);
    EXPECT_EQ(current_context(), primary_context(first.value()));
    char* const again = bound.allocate(4 * kib);
    sim::host_touch(again, 4 * kib);
    bound.deallocate(again, 4 * kib);
  }
}

TEST_F(plain, a_bound_allocator_follows_its_memory) {
  using allocator = host_allocator<int, any_resource<memory_access::host>>;
  const owned_stream other = make_stream();
  const allocator here{managed_resource{first}, stream()};
  const allocator there{managed_resource{first}, other.get()};
  EXPECT_TRUE(here != there);
  std::vector<int, allocator> source(10, 7, here);
  std::vector<int, allocator> target{there};
  const int* const data = source.data();
  target = std::move(source);
  EXPECT_EQ(target.data(), data);
  EXPECT_EQ(target.get_allocator().stream(), stream_ref{stream()});
  source.assign(3, 1);
  EXPECT_EQ(source.size(), 3U);
}

}  // namespace
}  // namespace millpond::test
