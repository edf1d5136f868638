#include <mutex>
#include <stdexcept>

#include "adaptors/upstreams.hpp"

namespace millpond::test {
namespace {

using spilling = pool_test;

TEST_F(spilling, frees_into_the_same_stack_until_the_request_fits) {
  const owned_stream stream = make_stream();
  any_resource<> stack;
  std::vector<void*> spillable;
  const statistics_adaptor counted{out_of_memory_adaptor{
      make_pool(pool_backend::automatic, 64 * mib), [&](const failed_request& request) {
        EXPECT_TRUE(request.bytes == 40 * mib && request.alignment == 512);
        EXPECT_EQ(request.failures, 5 - spillable.size());
        EXPECT_NE(dynamic_cast<const out_of_memory*>(&request.error), nullptr);
        stack.deallocate(request.stream.value(), spillable.back(), 16 * mib);
        spillable.pop_back();
        return true;
      }}};
  stack = counted;
  for (int block = 0; block < 4; ++block) spillable.push_back(stack.allocate(stream, 16 * mib));
  stack.deallocate(stream, stack.allocate(stream, 40 * mib, 512), 40 * mib, 512);
  ASSERT_EQ(spillable.size(), 1U);
  stack.deallocate(stream, spillable.back(), 16 * mib);
  EXPECT_EQ(counted.get_allocations_counter(), (counter{0, 4, 5}));
}

TEST_F(spilling, sees_a_foreign_bad_alloc_and_gives_the_caller_the_same_type) {
  struct foreign_error : std::bad_alloc {};
  const fake_upstream upstream;
  upstream->hook = [](const upstream_call&) { throw foreign_error{}; };
  std::size_t failures = 0;
  out_of_memory_adaptor adaptor{upstream, [&](const failed_request& request) {
                                  EXPECT_FALSE(request.stream.has_value());
                                  return (failures = request.failures) < 3;
                                }};
  EXPECT_THROW(std::ignore = adaptor.allocate_sync(1), foreign_error);
  EXPECT_EQ(failures, 3U);
}

TEST_F(spilling, does_not_run_after_a_fatal_error) {
  int calls = 0;
  out_of_memory_adaptor adaptor{device_pool{}, [&](const failed_request&) { return ++calls < 0; }};
  sim::inject_fault("cuMemCreate", CUDA_ERROR_ILLEGAL_ADDRESS);
  EXPECT_THROW(take_and_free(adaptor, mib), cuda_error);
  EXPECT_EQ(calls, 0);
}

TEST_F(spilling, is_not_entered_again_by_its_own_request_and_may_throw) {
  any_resource<> adaptor;
  int calls = 0;
  adaptor =
      out_of_memory_adaptor{limit_adaptor{fake_upstream{}, 10}, [&](const failed_request&) -> bool {
                              ++calls;
                              take_and_free(adaptor, 10);
                              EXPECT_THROW(take_and_free(adaptor, 11), out_of_memory);
                              throw std::domain_error{"nothing to spill"};
                            }};
  EXPECT_THROW(take_and_free(adaptor, 11), std::domain_error);
  EXPECT_THROW(take_and_free(adaptor, 11), std::domain_error);
  EXPECT_EQ(calls, 2);
}

TEST_F(spilling, works_on_many_threads_at_once) {
  const tracking_adaptor tracked{limit_adaptor{fake_upstream{}, 16}};
  any_resource<> stack;
  std::mutex mutex;
  std::vector<void*> garbage;
  const auto collect = [&](const failed_request& /*request*/) {
    std::unique_lock lock{mutex};
    const std::vector<void*> found = std::exchange(garbage, {});
    lock.unlock();
    for (void* const pointer : found) stack.deallocate(some_stream, pointer, 1);
    std::this_thread::yield();
    return true;
  };
  stack = out_of_memory_adaptor{tracked, collect};
  on_threads(8, [&](unsigned /*index*/) {
    for (int call = 0; call < 300; ++call) {
      void* const pointer = stack.allocate(some_stream, 1);
      const std::lock_guard lock{mutex};
      garbage.push_back(pointer);
    }
  });
  EXPECT_EQ(tracked.live_bytes(), garbage.size());
}

TEST_F(spilling, needs_a_callback) {
  EXPECT_THROW((out_of_memory_adaptor{fake_upstream{}, nullptr}), std::invalid_argument);
}

}  // namespace
}  // namespace millpond::test
