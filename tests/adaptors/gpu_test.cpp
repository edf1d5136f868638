#include <cuda_runtime_api.h>
#include <gtest/gtest.h>

#include <cstddef>
#include <stdexcept>
#include <thread>
#include <tuple>
#include <vector>

#include <millpond/millpond.hpp>

namespace millpond {
namespace {

constexpr std::size_t mib = std::size_t{1} << 20;

void require(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error{cudaGetErrorString(status)};
}

struct runtime_managed : synchronous_resource_base<runtime_managed> {
  static void* do_allocate_sync(std::size_t bytes, std::size_t /*alignment*/) {
    void* pointer = nullptr;
    require(cudaMallocManaged(&pointer, bytes));
    return pointer;
  }
  static void do_deallocate_sync(void* pointer, std::size_t /*bytes*/,
                                 std::size_t /*alignment*/) noexcept {
    EXPECT_EQ(cudaFree(pointer), cudaSuccess);
  }
  friend bool operator==(runtime_managed /*a*/, runtime_managed /*b*/) noexcept { return true; }
};

// Writes the block on the stream, and returns its last byte.
int written_and_read(const stream& on, void* pointer, std::size_t bytes, int value) {
  unsigned char last = 0;
  require(cudaMemsetAsync(pointer, value, bytes, on.get()));
  require(cudaMemcpyAsync(&last, static_cast<char*>(pointer) + bytes - 1, 1, cudaMemcpyDefault,
                          on.get()));
  on.synchronize();
  return last;
}

int last_prefetched_to(const void* pointer, std::size_t bytes) {
  int device = cudaInvalidDeviceId;
  require(cudaMemRangeGetAttribute(&device, sizeof device,
                                   cudaMemRangeAttributeLastPrefetchLocation, pointer, bytes));
  return device;
}

class adaptors_on_a_gpu : public testing::Test {
 protected:
  void SetUp() override {
    if (device_count() == 0) GTEST_SKIP() << "There is no GPU.";
    require(cudaSetDevice(0));
    set_error_handler([](const error_report& report) { ADD_FAILURE() << report.message; });
  }
  void TearDown() override {
    if (IsSkipped()) return;
    EXPECT_EQ(cudaDeviceSynchronize(), cudaSuccess);
    EXPECT_EQ(cudaGetLastError(), cudaSuccess);
    set_error_handler({});
  }
};

TEST_F(adaptors_on_a_gpu, an_installed_stack_counts_threads_that_have_no_context) {
  const tracking_adaptor tracked{device_pool{}};
  const statistics_adaptor stats{tracked};
  const scoped_default_resource installed{stats};
  {
    std::vector<std::jthread> threads;
    threads.reserve(8);
    for (int index = 0; index < 8; ++index) {
      threads.emplace_back([&stats, index] {
        const stream own;
        const statistics_scope scope{stats, "worker", counted_threads::own};
        for (int round = 0; round < 50; ++round) {
          void* const pointer = default_resource{}.allocate(own, mib);
          EXPECT_EQ(written_and_read(own, pointer, mib, index + 1), index + 1);
          default_resource{}.deallocate(own, pointer, mib);
        }
      });
    }
  }
  EXPECT_EQ(stats.get_allocations_counter().total, 8 * 50);
  EXPECT_EQ(stats.scopes().at(0).allocations.peak, 1);
  EXPECT_EQ(tracked.report(), "");
}

TEST_F(adaptors_on_a_gpu, the_default_resource_and_a_prefetcher_leave_a_capture_valid) {
  const stream own;
  const scoped_default_resource installed{prefetch_adaptor{device_pool{}}};
  require(cudaStreamBeginCapture(own.get(), cudaStreamCaptureModeGlobal));
  EXPECT_NO_THROW({
    void* const pointer = default_resource{}.allocate(own, mib);
    require(cudaMemsetAsync(pointer, 1, mib, own.get()));
    default_resource{}.deallocate(own, pointer, mib);
  });
  cudaGraph_t graph = nullptr;
  ASSERT_EQ(cudaStreamEndCapture(own.get(), &graph), cudaSuccess);
  require(cudaGraphDestroy(graph));
}

TEST_F(adaptors_on_a_gpu, a_spill_makes_room_and_no_refusal_leaves_an_error_behind) {
  const stream own;
  pool_options options;
  options.limit = 64 * mib;
  device_pool pool{device_id{0}, options};
  void* spillable = pool.allocate(own, 48 * mib);
  out_of_memory_adaptor spilling{pool, [&](const failed_request& request) {
                                   if (spillable == nullptr) return false;
                                   pool.deallocate(*request.stream, spillable, 48 * mib);
                                   spillable = nullptr;
                                   return true;
                                 }};
  void* const pointer = spilling.allocate(own, 32 * mib);
  EXPECT_EQ(spillable, nullptr);
  EXPECT_THROW(std::ignore = spilling.allocate(own, mib << 30), out_of_memory);
  EXPECT_EQ(cudaPeekAtLastError(), cudaSuccess);
  EXPECT_EQ(written_and_read(own, pointer, 32 * mib, 7), 7);
  spilling.deallocate(own, pointer, 32 * mib);
}

TEST_F(adaptors_on_a_gpu, managed_memory_is_prefetched_to_the_device) {
  int can_prefetch = 0;
  require(cudaDeviceGetAttribute(&can_prefetch, cudaDevAttrConcurrentManagedAccess, 0));
  if (can_prefetch == 0) GTEST_SKIP() << "The device can't prefetch.";
  const stream own;
  prefetch_adaptor adaptor{runtime_managed{}};
  void* const plain = runtime_managed{}.allocate_sync(4 * mib);
  void* const ordered = adaptor.allocate(own, 4 * mib);
  void* const synchronous = adaptor.allocate_sync(4 * mib);
  require(cudaDeviceSynchronize());
  EXPECT_EQ(last_prefetched_to(plain, 4 * mib), cudaInvalidDeviceId);
  EXPECT_EQ(last_prefetched_to(ordered, 4 * mib), 0);
  EXPECT_EQ(last_prefetched_to(synchronous, 4 * mib), 0);
  adaptor.deallocate_sync(synchronous, 4 * mib);
  adaptor.deallocate(own, ordered, 4 * mib);
  runtime_managed{}.deallocate_sync(plain, 4 * mib);
}

}  // namespace
}  // namespace millpond
