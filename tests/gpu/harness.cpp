#include "gpu/harness.hpp"

#include <gmock/gmock.h>

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <iostream>
#include <stdexcept>
#include <thread>
#include <utility>

#include "gpu/kernels.hpp"

namespace millpond {

void PrintTo(pool_backend backend, std::ostream* out) { *out << to_string(backend); }

}  // namespace millpond

namespace millpond::gpu {
namespace {

// Never freed, because cudaFreeHost waits for the device.
volatile std::uint32_t* map_flags(std::size_t count) {
  void* memory = nullptr;
  const std::size_t bytes = count * sizeof(std::uint32_t);
  require(cudaHostAlloc(&memory, bytes, cudaHostAllocMapped | cudaHostAllocPortable));
  return static_cast<std::uint32_t*>(std::memset(memory, 0, bytes));
}

// A flag comes round again only long after its kernel has ended.
volatile std::uint32_t* new_flag() {
  constexpr std::size_t count = 1 << 16;
  static volatile std::uint32_t* const flags = map_flags(count);
  static std::atomic<std::size_t> used{0};
  volatile std::uint32_t* flag = flags + used++ % count;
  *flag = 0;
  return flag;
}

volatile std::uint32_t* failed_seed() {
  static volatile std::uint32_t* const flag = map_flags(1);
  return flag;
}

std::uint64_t nanoseconds(std::chrono::nanoseconds time) {
  return static_cast<std::uint64_t>(time.count());
}

}  // namespace

void require(cudaError_t status, std::source_location where) {
  if (status == cudaSuccess) return;
  throw std::runtime_error{std::string{cudaGetErrorName(status)} + " at " + where.file_name() +
                           ":" + std::to_string(where.line())};
}

owned_stream make_stream(unsigned flags) {
  cudaStream_t handle = nullptr;
  require(cudaStreamCreateWithFlags(&handle, flags));
  return owned_stream{handle};
}

device_pool make_pool(pool_backend backend, std::optional<std::size_t> limit) {
  pool_options options;
  options.backend = backend;
  options.limit = limit;
  return device_pool{device_id{0}, options};
}

std::size_t device_free_bytes() {
  std::size_t free_bytes = 0;
  std::size_t total_bytes = 0;
  require(cudaMemGetInfo(&free_bytes, &total_bytes));
  return free_bytes;
}

void preload_kernels() {
  block scratch{nullptr, 256};
  require(cudaMalloc(&scratch.pointer, scratch.bytes));
  write(stream_ref::legacy(), scratch);
  check(stream_ref::legacy(), scratch);
  delay(stream_ref::legacy(), {});
  require(cudaDeviceSynchronize());
  require(cudaFree(scratch.pointer));
}

gate::gate(stream_ref stream, std::chrono::microseconds longest) : open_{new_flag()} {
  require(launch_wait(stream.get(), open_, nanoseconds(longest)));
}

void gate::open_after(stream_ref rival) {
  using clock = std::chrono::steady_clock;
  const auto deadline = clock::now() + std::chrono::milliseconds{20};
  while (cudaStreamQuery(rival.get()) == cudaErrorNotReady && clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::microseconds{200});
  }
  open();
  require(cudaDeviceSynchronize());
}

void delay(stream_ref stream, std::chrono::microseconds time) {
  require(launch_wait(stream.get(), new_flag(), nanoseconds(time)));
}

void write(stream_ref stream, block& target) {
  static std::atomic<std::uint32_t> seeds{0};
  target.seed = ++seeds;
  require(launch_write(stream.get(), target.pointer, target.bytes, target.seed));
}

void check(stream_ref stream, const block& target) {
  require(launch_check(stream.get(), target.pointer, target.bytes, target.seed, failed_seed()));
}

bool take_mismatch() {
  require(cudaDeviceSynchronize());
  const bool failed = *failed_seed() != 0;
  *failed_seed() = 0;
  return failed;
}

block allocate_written(device_pool& pool, stream_ref stream, std::size_t bytes) {
  block result{pool.allocate(stream, bytes), bytes};
  write(stream, result);
  return result;
}

void check_and_free(device_pool& pool, stream_ref stream, const block& target) {
  check(stream, target);
  pool.deallocate(stream, target.pointer, target.bytes);
}

void check_and_free(device_pool& pool, stream_ref stream, const std::vector<block>& targets) {
  for (const block& target : targets) check_and_free(pool, stream, target);
}

std::vector<block> sweep(device_pool& pool, stream_ref stream, std::size_t bytes) {
  return sweep([&](std::size_t size) { return pool.allocate(stream, size); }, stream, bytes);
}

std::vector<block> sweep(const std::function<void*(std::size_t)>& allocate, stream_ref stream,
                         std::size_t bytes) {
  // A launch blocks once about a thousand are queued, so each size takes only so many blocks.
  constexpr int most_of_a_size = 64;
  std::vector<block> taken;
  for (const std::size_t size : {bytes, 2 * mib, bytes}) {
    for (int count = 0; count < most_of_a_size; ++count) {
      try {
        taken.push_back({allocate(size), size});
      } catch (const out_of_memory&) {
        if (taken.empty()) throw;
        break;
      }
      write(stream, taken.back());
    }
  }
  return taken;
}

void make_old(device_pool& pool, stream_ref stream, std::size_t bytes) {
  for (int pair = 0; pair < 1000; ++pair) {
    pool.deallocate(stream, pool.allocate(stream, bytes), bytes);
  }
}

void exit_with_verdict() {
  // GoogleTest prints nothing in a death test's process, but shows its standard error.
  const auto& result = *testing::UnitTest::GetInstance()->current_test_info()->result();
  for (int part = 0; part < result.total_part_count(); ++part) {
    std::cerr << result.GetTestPartResult(part);
  }
  std::exit(result.Failed() ? EXIT_FAILURE : EXIT_SUCCESS);
}

void gpu_test::SetUp() {
  // Only the runtime is asked, so that a test can still be the library's first use.
  int devices = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&devices); status != cudaSuccess) {
    GTEST_SKIP() << "No GPU: " << cudaGetErrorString(status);
  }
  const char* driver = std::getenv("MILLPOND_DRIVER");
  ASSERT_STRNE(driver, "simulated") << "Kernels can't run on the simulator's memory";

  // CUDA doesn't survive a fork, so a death test must start the program anew.
  testing::GTEST_FLAG(death_test_style) = "threadsafe";
  require(cudaSetDevice(0));
  preload_kernels();
  set_error_handler([this](const error_report& report) {
    const std::scoped_lock lock{mutex_};
    reports_.push_back(report.message);
  });
  started_ = true;
}

void gpu_test::TearDown() {
  if (!started_) return;
  set_error_handler({});
  EXPECT_THAT(take_reports(), testing::IsEmpty());
  EXPECT_EQ(cudaGetLastError(), cudaSuccess);
  EXPECT_FALSE(take_mismatch()) << "A block lost its pattern";
}

std::vector<std::string> gpu_test::take_reports() {
  const std::scoped_lock lock{mutex_};
  return std::exchange(reports_, {});
}

}  // namespace millpond::gpu
