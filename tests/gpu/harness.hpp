#pragma once

#include <cuda_runtime_api.h>
#include <gtest/gtest.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <ostream>
#include <source_location>
#include <string>
#include <vector>

#include <millpond/millpond.hpp>

namespace millpond {

void PrintTo(pool_backend backend, std::ostream* out);

}  // namespace millpond

namespace millpond::gpu {

inline constexpr std::size_t kib = 1024;
inline constexpr std::size_t mib = 1024 * kib;
inline constexpr std::size_t gib = 1024 * mib;

/// Throws unless the call succeeded.
void require(cudaError_t status, std::source_location where = std::source_location::current());

struct stream_deleter {
  void operator()(cudaStream_t handle) const { cudaStreamDestroy(handle); }
};
/// Made by the runtime, as a user's stream is.
using owned_stream = std::unique_ptr<CUstream_st, stream_deleter>;
owned_stream make_stream(unsigned flags = cudaStreamNonBlocking);

device_pool make_pool(pool_backend backend, std::optional<std::size_t> limit = {});

/// As the driver counts them.
std::size_t device_free_bytes();

/// Loads the kernels into the current context. Loading at first use would wait for a gate.
void preload_kernels();

/// Holds back the stream's later work. It opens by itself after `longest`, so that a call that
/// waits on the host comes back and nothing can hang.
class gate {
 public:
  explicit gate(stream_ref stream,
                std::chrono::microseconds longest = std::chrono::milliseconds{200});
  gate(const gate&) = delete;
  gate& operator=(const gate&) = delete;
  ~gate() { open(); }

  [[nodiscard]] bool is_closed() const { return *open_ == 0; }
  void open() { *open_ = 1; }

  /// Lets `rival` run as far as it can, which makes a missing wait a certain corruption. Then
  /// opens, and waits for the device.
  void open_after(stream_ref rival);

 private:
  volatile std::uint32_t* open_;
};

/// Keeps the stream busy for that long.
void delay(stream_ref stream, std::chrono::microseconds time);

/// A block, and the pattern that was last written to it.
struct block {
  void* pointer = nullptr;
  std::size_t bytes = 0;
  std::uint32_t seed = 0;
};

/// Queues the write of a pattern that no other block has.
void write(stream_ref stream, block& target);
/// Queues a check of the pattern. A mismatch fails the test when it ends.
void check(stream_ref stream, const block& target);
/// Waits for the device, and says whether a check has failed since the last call.
bool take_mismatch();

block allocate_written(device_pool& pool, stream_ref stream, std::size_t bytes);
void check_and_free(device_pool& pool, stream_ref stream, const block& target);
void check_and_free(device_pool& pool, stream_ref stream, const std::vector<block>& targets);

/// Allocates and writes all that a pool with a limit will give, so that a block which it hands out
/// too early is overwritten wherever it lies. It starts with blocks of `bytes`; one must be had.
std::vector<block> sweep(device_pool& pool, stream_ref stream, std::size_t bytes);
std::vector<block> sweep(const std::function<void*(std::size_t)>& allocate, stream_ref stream,
                         std::size_t bytes);

/// Enough frees that the pool caches the stream's blocks and fences it rarely.
void make_old(device_pool& pool, stream_ref stream, std::size_t bytes);

/// Ends a death test's process through its exit handlers, with the test's failures as its status.
[[noreturn]] void exit_with_verdict();

/// Skips where there is no GPU. Fails on a mismatch, an error report or an error left in CUDA.
class gpu_test : public testing::Test {
 protected:
  void SetUp() override;
  void TearDown() override;

  /// The messages that the error handler has had since the last call.
  std::vector<std::string> take_reports();

 private:
  bool started_ = false;
  std::mutex mutex_;
  std::vector<std::string> reports_;
};

class backend_test : public gpu_test, public testing::WithParamInterface<pool_backend> {};

inline auto both_backends() {
  return testing::Values(pool_backend::virtual_memory, pool_backend::chunks);
}

}  // namespace millpond::gpu
