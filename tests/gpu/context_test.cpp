#include <cuda.h>
#include <dlfcn.h>

#include <future>
#include <stdexcept>

#include "gpu/harness.hpp"

namespace millpond::gpu {
namespace {

// Looked up at run time, so that the program starts where there is no driver.
template <class... Arguments>
void call_driver(const char* name, Arguments... arguments) {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  const auto function = reinterpret_cast<CUresult (*)(Arguments...)>(dlsym(library, name));
  if (function == nullptr || function(arguments...) != CUDA_SUCCESS) {
    throw std::runtime_error{std::string{name} + " failed"};
  }
}

CUcontext current_context() {
  CUcontext context = nullptr;
  call_driver("cuCtxGetCurrent", &context);
  return context;
}

/// A context beside device 0's primary one, which is current whenever this one is not.
class second_context {
 public:
  second_context() {
    call_driver("cuCtxCreate_v2", &own_, 0U, CUdevice{0});
    preload_kernels();
    CUcontext popped = nullptr;
    call_driver("cuCtxPopCurrent_v2", &popped);
  }
  second_context(const second_context&) = delete;
  second_context& operator=(const second_context&) = delete;
  ~second_context() {
    EXPECT_NO_THROW(leave());
    EXPECT_NO_THROW(call_driver("cuCtxDestroy_v2", own_));
  }

  void enter() const { call_driver("cuCtxSetCurrent", own_); }
  void leave() const { call_driver("cuCtxSetCurrent", primary_); }
  [[nodiscard]] bool is_current() const { return current_context() == own_; }

 private:
  CUcontext primary_ = current_context();
  CUcontext own_ = nullptr;
};

using gpu_context = backend_test;

TEST_P(gpu_context, thread_with_no_context_uses_a_pool_and_still_has_none) {
  const owned_stream stream = make_stream();
  std::optional<device_pool> pool;
  block target{nullptr, 8 * mib};
  const auto without_context = [](const auto& action) {
    std::async(std::launch::async, [&] {
      ASSERT_EQ(current_context(), nullptr);
      action();
      EXPECT_EQ(current_context(), nullptr);
    }).get();
  };

  without_context([&] {
    pool = make_pool(GetParam());
    for (const stream_ref special : {stream_ref::legacy(), stream_ref::per_thread()}) {
      make_old(*pool, special, kib);
    }
    target.pointer = pool->allocate(stream, target.bytes);
  });
  delay(stream, std::chrono::milliseconds{50});
  write(stream, target);
  check(stream, target);
  without_context([&] {
    pool->deallocate(stream, target.pointer, target.bytes);
    pool->trim();
    EXPECT_EQ(pool->usage().held_bytes, 0U);
    pool.reset();
  });

  EXPECT_FALSE(take_mismatch());
}

TEST_P(gpu_context, legacy_stream_means_the_pools_own_under_a_second_context) {
  const second_context second;
  const owned_stream rival = make_stream();
  second.enter();
  device_pool pool = make_pool(GetParam(), 128 * mib);
  block target{pool.allocate(stream_ref::legacy(), 96 * mib), 96 * mib};
  EXPECT_TRUE(second.is_current());

  second.leave();
  gate held{stream_ref::legacy()};
  write(stream_ref::legacy(), target);
  second.enter();
  pool.deallocate(stream_ref::legacy(), target.pointer, target.bytes);
  EXPECT_TRUE(second.is_current());
  second.leave();

  const std::vector<block> taken = sweep(pool, rival, target.bytes);
  held.open_after(rival);
  check_and_free(pool, rival, taken);
  EXPECT_FALSE(take_mismatch());
}

// The second context may not be able to touch the memory, so the order is watched, not its effect.
TEST_P(gpu_context, stream_of_a_second_context_is_ordered_or_refused) {
  constexpr std::size_t bytes = 96 * mib;
  const second_context second;
  const owned_stream rival = make_stream();
  second.enter();
  const owned_stream foreign = make_stream();
  second.leave();
  device_pool pool = make_pool(GetParam(), 128 * mib);

  void* pointer = nullptr;
  try {
    pointer = pool.allocate(foreign, bytes);
  } catch (const std::invalid_argument&) {
    EXPECT_EQ(pool.usage().live_blocks, 0U);
    return;
  }
  second.enter();
  const gate held{foreign};
  second.leave();
  pool.deallocate(foreign, pointer, bytes);

  const block taken = allocate_written(pool, rival, bytes);
  require(cudaStreamSynchronize(rival.get()));
  EXPECT_FALSE(held.is_closed()) << "The block was written before the work that preceded its free";
  check_and_free(pool, rival, taken);
  pool.trim();
}

TEST_P(gpu_context, peer_reads_blocks_from_before_and_after_growth_and_trim) {
  int can_access = 0;
  if (device_count() >= 2) require(cudaDeviceCanAccessPeer(&can_access, 1, 0));
  if (can_access == 0) GTEST_SKIP() << "Needs two devices that are peers";

  device_pool pool = make_pool(GetParam());
  const owned_stream stream = make_stream();
  std::vector<block> blocks{allocate_written(pool, stream, 64 * mib)};
  pool.enable_peer_access(device_id{1});
  blocks.push_back(allocate_written(pool, stream, 128 * mib));
  check_and_free(pool, stream, allocate_written(pool, stream, 256 * mib));
  pool.trim();
  blocks.push_back(allocate_written(pool, stream, 512 * mib));
  require(cudaDeviceSynchronize());

  require(cudaSetDevice(1));
  for (const block& target : blocks) check(stream_ref::legacy(), target);
  EXPECT_FALSE(take_mismatch());
  require(cudaSetDevice(0));
  check_and_free(pool, stream, blocks);
}

INSTANTIATE_TEST_SUITE_P(, gpu_context, both_backends(), testing::PrintToStringParamName{});

}  // namespace
}  // namespace millpond::gpu
