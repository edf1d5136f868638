#include <cmath>
#include <future>
#include <mutex>
#include <random>
#include <utility>

#include "gpu/harness.hpp"

namespace millpond::gpu {
namespace {

using clock = std::chrono::steady_clock;

// Less than the threads would like to hold, so that they take memory from each other all the time.
constexpr std::size_t limit = 192 * mib;
constexpr unsigned thread_count = 6;
constexpr std::size_t most_blocks_per_thread = 24;

/// Holds one block on its way from one thread to another.
class mailbox {
 public:
  mailbox() { require(cudaEventCreateWithFlags(&written_, cudaEventDisableTiming)); }
  mailbox(const mailbox&) = delete;
  mailbox& operator=(const mailbox&) = delete;
  ~mailbox() { cudaEventDestroy(written_); }

  /// Leaves `given`, and returns the block that was there, ready for `stream`. Either may be null.
  block exchange(stream_ref stream, const block& given) {
    const std::scoped_lock lock{mutex_};
    require(cudaStreamWaitEvent(stream.get(), written_));
    require(cudaEventRecord(written_, stream.get()));
    return std::exchange(waiting_, given);
  }

 private:
  std::mutex mutex_;
  cudaEvent_t written_ = nullptr;
  block waiting_;
};

class worker {
 public:
  worker(device_pool& pool, mailbox& mail, unsigned seed)
      : pool_{pool}, mail_{mail}, random_{seed}, declares_{seed % 3 == 0} {
    start_stream();
  }

  /// Returns the number of blocks that it got.
  std::size_t run_until(clock::time_point deadline) {
    while (clock::now() < deadline) step();
    check_and_free(pool_, stream_, blocks_);
    return allocated_;
  }

 private:
  std::size_t below(std::size_t bound) { return random_() % bound; }

  void step() {
    const std::size_t choice = below(10'000);
    if (choice < 2) {
      pool_.trim(below(limit));
    } else if (choice < 6) {
      replace_stream();
    } else if (choice < 300) {
      delay(stream_, std::chrono::microseconds{below(500)});
    } else if (blocks_.empty() || (choice < 6000 && blocks_.size() < most_blocks_per_thread)) {
      allocate();
    } else if (choice % 32 == 0) {
      const block received = mail_.exchange(stream_, take_any());
      if (received.pointer != nullptr) blocks_.push_back(received);
    } else if (choice % 32 == 1) {
      free_under_a_reader(take_any());
    } else {
      check_and_free(pool_, stream_, take_any());
    }
  }

  void allocate() {
    const double exponent = std::uniform_real_distribution{6.0, 23.0}(random_);
    const std::size_t bytes = 4 * static_cast<std::size_t>(std::exp2(exponent));
    try {
      block target{below(50) == 0 ? pool_.allocate_sync(bytes) : pool_.allocate(stream_, bytes),
                   bytes};
      write(stream_, target);
      blocks_.push_back(target);
      ++allocated_;
    } catch (const out_of_memory&) {
      if (!blocks_.empty()) check_and_free(pool_, stream_, take_any());
    }
  }

  block take_any() {
    std::swap(blocks_[below(blocks_.size())], blocks_.back());
    const block taken = blocks_.back();
    blocks_.pop_back();
    return taken;
  }

  void free_under_a_reader(const block& target) {
    follow(reader_, stream_);
    pool_.use_on(target.pointer, reader_);
    delay(reader_, std::chrono::microseconds{300});
    check(reader_, target);
    pool_.deallocate(stream_, target.pointer, target.bytes);
  }

  static void follow(stream_ref later, stream_ref earlier) {
    cudaEvent_t event = nullptr;
    require(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    require(cudaEventRecord(event, earlier.get()));
    require(cudaStreamWaitEvent(later.get(), event));
    require(cudaEventDestroy(event));
  }

  // The old stream dies with work pending, and the new one does not wait for it.
  void replace_stream() {
    delay(stream_, std::chrono::milliseconds{1});
    check_and_free(pool_, stream_, std::exchange(blocks_, {}));
    declared_.end();
    stream_.reset();
    start_stream();
  }

  void start_stream() {
    stream_ = make_stream();
    if (declares_) declared_ = pool_.declare_stream(stream_);
  }

  device_pool& pool_;
  mailbox& mail_;
  std::mt19937_64 random_;
  bool declares_;
  owned_stream reader_ = make_stream();
  owned_stream stream_;
  declaration declared_;
  std::vector<block> blocks_;
  std::size_t allocated_ = 0;
};

using gpu_soak = backend_test;

TEST_P(gpu_soak, threads_under_a_tight_limit_lose_no_pattern_and_no_memory) {
  device_pool pool = make_pool(GetParam(), limit);
  mailbox mail;
  const auto deadline = clock::now() + std::chrono::seconds{5};

  std::vector<std::future<std::size_t>> workers;
  workers.reserve(thread_count);
  for (unsigned seed = 0; seed < thread_count; ++seed) {
    workers.push_back(std::async(std::launch::async, [&, seed] {
      require(cudaSetDevice(0));
      return worker{pool, mail, seed}.run_until(deadline);
    }));
  }
  for (auto& finished : workers) EXPECT_GT(finished.get(), 100U);

  const owned_stream stream = make_stream();
  if (const block last = mail.exchange(stream, {}); last.pointer != nullptr) {
    check_and_free(pool, stream, last);
  }
  EXPECT_FALSE(take_mismatch());
  pool.trim();
  const pool_usage usage = pool.usage();
  EXPECT_EQ(usage.live_blocks, 0U);
  EXPECT_EQ(usage.held_bytes, 0U);
  EXPECT_LE(usage.peak_held_bytes, limit);
  if (GetParam() == pool_backend::virtual_memory) {
    EXPECT_GT(usage.pages_moved, 0U);
  }
}

INSTANTIATE_TEST_SUITE_P(, gpu_soak, both_backends(), testing::PrintToStringParamName{});

}  // namespace
}  // namespace millpond::gpu
