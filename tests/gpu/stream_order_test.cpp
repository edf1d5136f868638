// Each test queues a write behind a gate and frees the block. A rival then takes all of the pool
// and writes to it. If the pool lets the rival run first, the late write spoils the rival's
// pattern.

#include <future>
#include <optional>
#include <tuple>

#include "gpu/harness.hpp"
#include "gpu/per_thread_source.hpp"

namespace millpond::gpu {
namespace {

using gpu_harness = gpu_test;

TEST_F(gpu_harness, catches_a_reuse_that_is_not_ordered) {
  const owned_stream first = make_stream();
  const owned_stream rival = make_stream();
  block early{nullptr, mib};
  require(cudaMalloc(&early.pointer, early.bytes));
  block late = early;

  gate held{first};
  write(first, early);
  write(rival, late);
  held.open_after(rival);
  check(rival, late);

  EXPECT_TRUE(take_mismatch());
  require(cudaFree(early.pointer));
}

constexpr std::size_t limit = 128 * mib;
constexpr std::size_t small = 64 * kib;
// The pool has no room for a second one.
constexpr std::size_t large = 96 * mib;

enum class stream_age { young, old };
using scenario = std::tuple<pool_backend, stream_age, std::size_t>;

class gpu_stream_order : public gpu_test, public testing::WithParamInterface<scenario> {
 protected:
  void SetUp() override {
    gpu_test::SetUp();
    if (IsSkipped() || HasFatalFailure()) return;
    pool_ = make_pool(std::get<pool_backend>(GetParam()), limit);
  }

  void TearDown() override {
    if (pool_ && !HasFailure()) {
      EXPECT_EQ(pool_->usage().live_blocks, 0U);
    }
    pool_.reset();
    gpu_test::TearDown();
  }

  device_pool& pool() { return *pool_; }
  static std::size_t bytes() { return std::get<std::size_t>(GetParam()); }

  void age(stream_ref stream) {
    if (std::get<stream_age>(GetParam()) == stream_age::old) make_old(pool(), stream, bytes());
  }

  owned_stream aged_stream() {
    owned_stream result = make_stream();
    age(result);
    return result;
  }

  block allocate(stream_ref stream) { return {pool().allocate(stream, bytes()), bytes()}; }

  void write_and_free(stream_ref stream, block target, const gate& held) {
    write(stream, target);
    check_and_free(pool(), stream, target);
    EXPECT_TRUE(held.is_closed()) << "The free waited for the stream";
  }

  void race(stream_ref rival, gate& held) {
    const std::vector<block> taken = sweep(pool(), rival, bytes());
    held.open_after(rival);
    check_and_free(pool(), rival, taken);
    EXPECT_FALSE(take_mismatch());
  }

 private:
  std::optional<device_pool> pool_;
};

TEST_P(gpu_stream_order, another_stream_waits_for_the_work_before_the_free) {
  const owned_stream first = aged_stream();
  const owned_stream rival = aged_stream();
  const block target = allocate(first);
  gate held{first};
  write_and_free(first, target, held);
  race(rival, held);
}

TEST_P(gpu_stream_order, order_holds_through_a_stream_that_only_passes_the_block_on) {
  const owned_stream first = aged_stream();
  const owned_stream middle = aged_stream();
  const owned_stream rival = aged_stream();
  const block target = allocate(first);
  gate held{first};
  write_and_free(first, target, held);
  pool().deallocate(middle, allocate(middle).pointer, bytes());
  race(rival, held);
}

TEST_P(gpu_stream_order, reused_stream_handle_waits_for_the_old_stream) {
  owned_stream first = aged_stream();
  const block target = allocate(first);
  gate held{first};
  write_and_free(first, target, held);

  const auto old_handle = reinterpret_cast<std::uintptr_t>(first.get());
  first.reset();
  std::vector<owned_stream> made;
  const auto has_repeated = [&] {
    return !made.empty() && reinterpret_cast<std::uintptr_t>(made.back().get()) == old_handle;
  };
  while (!has_repeated() && made.size() < 32) made.push_back(make_stream());

  race(made.back(), held);
  if (!has_repeated()) GTEST_SKIP() << "The driver gave only new handles";
}

TEST_P(gpu_stream_order, null_stream_is_the_legacy_stream_in_an_ordinary_source_file) {
  cudaStream_t null_stream = nullptr;
  const owned_stream rival = aged_stream();
  age(null_stream);
  const block target = allocate(null_stream);
  gate held{cudaStreamLegacy};
  write_and_free(null_stream, target, held);
  race(rival, held);
}

TEST_P(gpu_stream_order, per_thread_streams_of_two_threads_are_two_streams) {
  age(cudaStreamPerThread);
  std::optional<gate> held;
  std::async(std::launch::async, [&] {
    require(cudaSetDevice(0));
    age(cudaStreamPerThread);
    const block target = allocate(cudaStreamPerThread);
    write_and_free(cudaStreamPerThread, target, held.emplace(cudaStreamPerThread));
  }).get();
  race(cudaStreamPerThread, *held);
}

TEST_P(gpu_stream_order, null_stream_is_each_threads_own_in_a_per_thread_source_file) {
  std::optional<gate> held;
  std::async(std::launch::async, [&] {
    require(cudaSetDevice(0));
    age(cudaStreamPerThread);
    block target{per_thread_source::allocate(pool(), bytes()), bytes()};
    held.emplace(cudaStreamPerThread);
    write(cudaStreamPerThread, target);
    per_thread_source::deallocate(pool(), target.pointer, target.bytes);
  }).get();

  const std::vector<block> taken =
      sweep([&](std::size_t size) { return per_thread_source::allocate(pool(), size); },
            cudaStreamPerThread, bytes());
  held->open_after(cudaStreamPerThread);
  check_and_free(pool(), cudaStreamPerThread, taken);
  EXPECT_FALSE(take_mismatch());
}

TEST_P(gpu_stream_order, use_on_covers_work_queued_after_the_call) {
  const owned_stream owner = aged_stream();
  const owned_stream reader = make_stream();
  const block target = allocate_written(pool(), owner, bytes());
  require(cudaStreamSynchronize(owner.get()));

  pool().use_on(target.pointer, reader);
  gate held{reader};
  check(reader, target);
  pool().deallocate(owner, target.pointer, target.bytes);
  EXPECT_TRUE(held.is_closed()) << "The free waited for the second stream";
  race(owner, held);
}

TEST_P(gpu_stream_order, synchronous_allocate_gives_memory_that_any_stream_may_use) {
  const owned_stream first = aged_stream();
  const owned_stream rival = make_stream();
  const block target = allocate(first);
  gate held{first, std::chrono::milliseconds{100}};
  write_and_free(first, target, held);

  const std::vector<block> taken =
      sweep([&](std::size_t size) { return pool().allocate_sync(size); }, rival, bytes());
  held.open_after(rival);
  check_and_free(pool(), rival, taken);
  EXPECT_FALSE(take_mismatch());
}

TEST_P(gpu_stream_order, synchronous_free_follows_the_legacy_stream) {
  const owned_stream rival = aged_stream();
  age(cudaStreamLegacy);
  block target{pool().allocate_sync(bytes()), bytes()};
  gate held{cudaStreamLegacy};
  write(cudaStreamLegacy, target);
  pool().deallocate_sync(target.pointer, target.bytes);
  race(rival, held);
}

TEST_P(gpu_stream_order, declared_stream_is_fenced_on_demand) {
  const owned_stream first = make_stream();
  const owned_stream rival = aged_stream();
  const declaration declared = pool().declare_stream(first);
  age(first);
  const block target = allocate(first);
  gate held{first};
  write_and_free(first, target, held);
  race(rival, held);
}

TEST_P(gpu_stream_order, declared_stream_may_die_after_its_declaration_with_work_pending) {
  owned_stream first = make_stream();
  const owned_stream rival = aged_stream();
  declaration declared = pool().declare_stream(first);
  age(first);
  const block target = allocate(first);
  gate held{first};
  write_and_free(first, target, held);
  declared.end();
  first.reset();
  race(rival, held);
}

std::string scenario_name(const testing::TestParamInfo<scenario>& info) {
  const auto [backend, age, bytes] = info.param;
  return std::string{to_string(backend)} + (age == stream_age::old ? "_old" : "_young") +
         (bytes == large ? "_large" : "_small");
}

INSTANTIATE_TEST_SUITE_P(, gpu_stream_order,
                         testing::Combine(both_backends(),
                                          testing::Values(stream_age::young, stream_age::old),
                                          testing::Values(small, large)),
                         scenario_name);

}  // namespace
}  // namespace millpond::gpu
