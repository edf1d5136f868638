// The promises that every resource keeps. Each test runs over each subject, on both drivers.

#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <limits>
#include <map>
#include <stdexcept>
#include <thread>
#include <vector>

#include <millpond/default_pool.hpp>
#include <millpond/pinned_pool.hpp>

#include "conformance/fixture.hpp"
#include "driver/hold.hpp"
#include "support/reports.hpp"

namespace millpond::test {
namespace {

constexpr std::size_t simulated_bytes = 16 * gib;
/// Two of these don't fit a subject's limit, so the second must reuse the first.
constexpr std::size_t most_of_limit = 40 * mib;
/// How long a stream is held for a call that is free to wait for it.
constexpr std::chrono::milliseconds briefly{20};

/// Device memory that is all one byte. Blocks are written by copying from it, which every kind of
/// memory allows.
class pattern {
 public:
  pattern(unsigned char value, CUstream stream) : value_{value} {
    check(cu().memset_async(source_.address(), value, most_of_limit, stream));
    // The first copy may load a kernel, which waits for the device.
    check(cu().memcpy_async(source_.address(), source_.address() + mib, mib, stream));
    check(cu().stream_synchronize(stream));
  }

  void write(CUstream stream, void* block, std::size_t bytes) const {
    check(cu().memcpy_async(as_address(block), source_.address(), bytes, stream));
  }

  /// Waits for the stream.
  [[nodiscard]] bool fills(CUstream stream, const void* block, std::size_t bytes) const {
    std::vector<unsigned char> seen(bytes);
    check(cu().memcpy_async(as_address(seen.data()), as_address(block), bytes, stream));
    check(cu().stream_synchronize(stream));
    return seen[0] == value_ && std::memcmp(seen.data(), seen.data() + 1, bytes - 1) == 0;
  }

 private:
  unsigned char value_;
  mapped_page source_{most_of_limit};
};

/// Lets pools that have died, and the process's own, give back all that they hold.
void drain() {
  synchronize();
  if (simulated()) synchronize(primary_context(1));
  for (int device = 0; device < (simulated() ? 2 : 1); ++device) {
    default_pool(device_id{device}).trim();
  }
  default_pinned_pool().trim();
}

}  // namespace

struct conformance::state {
  explicit state(const subject& chosen)
      : resource{chosen.make()}, bytes{chosen.limited ? most_of_limit : mib} {}

  report_log reports;
  context_scope scope;
  owned_stream owned_a = make_stream();
  owned_stream owned_b = make_stream();
  CUstream a = owned_a.get();
  CUstream b = owned_b.get();
  pattern stale{0xAA, a};
  pattern fresh{0xBB, a};
  sim::memory_figures device_before = sim::memory();
  sim::memory_figures pinned_before = sim::pinned_memory();
  sim::object_counts objects_before = sim::live_objects();
  any_resource<> resource;
  /// A size that the subject will reuse, if it reuses anything.
  std::size_t bytes;

  /// Frees a block on `stream` behind a write to it.
  void write_and_free(CUstream stream, void* block) {
    stale.write(stream, block, bytes);
    resource.deallocate(stream, block, bytes);
  }

  void round_trip(CUstream stream, std::size_t size = 4 * kib) {
    void* const block = resource.allocate(stream, size);
    fresh.write(stream, block, size);
    EXPECT_TRUE(fresh.fills(stream, block, size));
    resource.deallocate(stream, block, size);
  }
};

conformance::conformance() = default;
conformance::~conformance() = default;

void conformance::SetUp() {
  if (!have_device()) GTEST_SKIP() << "there is no GPU";
  if (simulated()) {
    sim::configure({{.total_bytes = simulated_bytes}, {.total_bytes = simulated_bytes}});
    sim::reset();
    sim::set_lag(until_awaited);
  }
  spill_count = 0;
  state_ = std::make_unique<state>(GetParam());
}

void conformance::TearDown() {
  if (state_ == nullptr) return;
  sim::clear_faults();
  state_->resource = {};
  drain();
  EXPECT_EQ(state_->reports.take_text(), "");
  if (simulated()) {
    EXPECT_EQ(violation_text(), "");
    EXPECT_EQ(sim::memory().held_bytes, state_->device_before.held_bytes);
    EXPECT_EQ(sim::pinned_memory().held_bytes, state_->pinned_before.held_bytes);
    EXPECT_EQ(sim::live_objects().allocations, state_->objects_before.allocations);
    EXPECT_EQ(sim::live_objects().memory_pools, state_->objects_before.memory_pools);
  }
  state_.reset();
}

// Stream order

TEST_P(conformance, a_freed_block_reaches_another_stream_only_after_its_work) {
  state& t = bench();
  owned_stream brief = make_stream();
  void* const first = t.resource.allocate(brief.get(), t.bytes);
  const hold busy{brief.get(), briefly};
  t.write_and_free(brief.get(), first);
  brief.reset();

  void* const second = t.resource.allocate(t.b, t.bytes);
  t.fresh.write(t.b, second, t.bytes);
  synchronize();
  EXPECT_TRUE(t.fresh.fills(t.b, second, t.bytes));
  t.resource.deallocate(t.b, second, t.bytes);
}

TEST_P(conformance, synchronous_memory_is_usable_on_any_stream_at_once) {
  state& t = bench();
  void* const first = t.resource.allocate(t.a, t.bytes);
  const hold busy{t.a, briefly};
  t.write_and_free(t.a, first);

  void* const second = t.resource.allocate_sync(t.bytes);
  t.fresh.write(t.b, second, t.bytes);
  synchronize();
  EXPECT_TRUE(t.fresh.fills(t.b, second, t.bytes));
  t.resource.deallocate_sync(second, t.bytes);
}

TEST_P(conformance, a_synchronous_free_comes_after_the_legacy_streams_work) {
  state& t = bench();
  void* const first = t.resource.allocate_sync(t.bytes);
  const hold busy{CU_STREAM_LEGACY, briefly};
  t.stale.write(CU_STREAM_LEGACY, first, t.bytes);
  t.resource.deallocate_sync(first, t.bytes);

  void* const second = t.resource.allocate(t.b, t.bytes);
  t.fresh.write(t.b, second, t.bytes);
  synchronize();
  EXPECT_TRUE(t.fresh.fills(t.b, second, t.bytes));
  t.resource.deallocate(t.b, second, t.bytes);
}

TEST_P(conformance, a_new_block_may_be_written_at_once_by_the_cpu_or_else_its_stream) {
  state& t = bench();
  void* const first = t.resource.allocate(t.a, t.bytes);
  const hold busy{t.a, briefly};
  t.write_and_free(t.a, first);

  void* const second = t.resource.allocate(t.a, t.bytes);
  if (GetParam().host_accessible) {
    if (simulated()) sim::host_touch(second, t.bytes);
    std::memset(second, 0xBB, t.bytes);
  } else {
    t.fresh.write(t.a, second, t.bytes);
  }
  EXPECT_TRUE(t.fresh.fills(t.a, second, t.bytes));
  t.resource.deallocate(t.a, second, t.bytes);
}

// Running out

TEST_P(conformance, idle_memory_is_given_up_before_a_request_fails) {
  state& t = bench();
  if (simulated()) {
    sim::set_foreign_bytes(simulated_bytes - sim::memory().held_bytes - subject_limit);
    sim::set_pinned_limit(sim::pinned_memory().held_bytes + subject_limit);
  }
  void* const half = t.resource.allocate(t.a, subject_limit / 2);
  t.stale.write(t.a, half, 4 * kib);
  t.resource.deallocate(t.a, half, subject_limit / 2);

  void* const larger = t.resource.allocate(t.b, subject_limit / 4 * 3);
  t.fresh.write(t.b, larger, 4 * kib);
  EXPECT_TRUE(t.fresh.fills(t.b, larger, 4 * kib));
  if (GetParam().limited) {
    EXPECT_THROW(static_cast<void>(t.resource.allocate(t.b, subject_limit / 2)), out_of_memory);
  }
  t.resource.deallocate(t.b, larger, subject_limit / 4 * 3);
}

TEST_P(conformance, huge_requests_fail_and_harm_nothing) {
  state& t = bench();
  constexpr std::size_t most = std::numeric_limits<std::size_t>::max();
  constexpr std::size_t top_bit = most / 2 + 1;
  void* const kept = t.resource.allocate(t.a, 4 * kib);
  t.stale.write(t.a, kept, 4 * kib);
  for (const std::size_t bytes : {most, most - 3, most - 255, top_bit, mib * gib, 2 * kib * gib}) {
    // The driver may grant terabytes of managed memory.
    if (bytes < mib * gib && GetParam().host_accessible) continue;
    for (const std::size_t alignment : {default_alignment, 2 * mib}) {
      EXPECT_THROW(static_cast<void>(t.resource.allocate(t.a, bytes, alignment)), out_of_memory)
          << bytes << " at " << alignment;
    }
    EXPECT_THROW(static_cast<void>(t.resource.allocate_sync(bytes)), out_of_memory) << bytes;
  }
  EXPECT_THROW(static_cast<void>(t.resource.allocate(t.a, 1, top_bit)), std::exception);
  EXPECT_EQ(cu().ctx_synchronize(), CUDA_SUCCESS);
  t.round_trip(t.a);
  EXPECT_TRUE(t.stale.fills(t.a, kept, 4 * kib));
  t.resource.deallocate(t.a, kept, 4 * kib);
}

TEST_P(conformance, a_fatal_error_is_not_taken_for_a_lack_of_memory) {
  if (!simulated()) GTEST_SKIP() << "only the simulator injects faults";
  state& t = bench();
  for (const char* call : {"cuMemAlloc", "cuMemCreate", "cuMemAllocFromPoolAsync",
                           "cuMemAllocManaged", "cuMemHostAlloc", "cuMemHostRegister"}) {
    sim::inject_fault(call, CUDA_ERROR_ILLEGAL_ADDRESS, 1, 1000);
  }
  EXPECT_THROW(static_cast<void>(t.resource.allocate(t.a, t.bytes)), cuda_error);
  EXPECT_EQ(spill_count, 0);
  sim::clear_faults();
  t.round_trip(t.a, t.bytes);
}

// Any thread, any current device

TEST_P(conformance, any_context_may_be_current_and_stays_so) {
  state& t = bench();
  static auto* const second_context = new_context();
  std::vector<CUcontext> contexts{nullptr, second_context};
  if (simulated()) contexts.push_back(primary_context(1));
  for (CUcontext context : contexts) {
    std::thread{[&] {
      if (context != nullptr) check(cu().ctx_set_current(context));
      any_resource<> resource = GetParam().make();
      void* const ordered = resource.allocate(t.a, mib);
      void* const synchronous = resource.allocate_sync(mib);
      if (simulated() && resource.device()) {
        EXPECT_LE(sim::resolve(synchronous, mib).at(0).device, 0);
      }
      {
        const context_scope scope;
        t.fresh.write(t.a, ordered, mib);
        EXPECT_TRUE(t.fresh.fills(t.a, ordered, mib));
      }
      resource.deallocate(t.a, ordered, mib);
      resource.deallocate_sync(synchronous, mib);
      resource = {};
      EXPECT_EQ(current_context(), context);
    }}.join();
  }
}

TEST_P(conformance, threads_share_it) {
  state& t = bench();
  std::vector<std::jthread> threads;
  for (const pattern* own : {&t.stale, &t.fresh, &t.stale, &t.fresh}) {
    threads.emplace_back([own, resource = t.resource]() mutable {
      const context_scope scope;
      const owned_stream stream = make_stream();
      for (std::size_t bytes = 1; bytes < 256 * kib; bytes = 2 * bytes + 1) {
        void* const block = resource.allocate(stream.get(), bytes);
        own->write(stream.get(), block, bytes);
        EXPECT_TRUE(own->fills(stream.get(), block, bytes));
        own->write(stream.get(), block, bytes);
        resource.deallocate(stream.get(), block, bytes);
      }
    });
  }
}

// Graph capture

TEST_P(conformance, a_graph_keeps_the_block_that_it_allocated_and_freed) {
  state& t = bench();
  const mapped_page result;
  capture active{t.a};
  void* const inside = t.resource.allocate(t.a, mib);
  t.stale.write(t.a, inside, mib);
  check(cu().memcpy_async(result.address(), as_address(inside), mib, t.a));
  t.resource.deallocate(t.a, inside, mib);
  owned_executable graph = instantiate(active.end());
  EXPECT_EQ(t.reports.take().size(), GetParam().frees_in_capture ? 0U : 1U);

  void* const outside = t.resource.allocate(t.b, mib);
  t.fresh.write(t.b, outside, mib);
  check(cu().stream_synchronize(t.b));
  for (int launch = 0; launch < 2; ++launch) {
    t.fresh.write(t.a, result.data(), mib);
    check(cu().graph_launch(graph.get(), t.a));
    EXPECT_TRUE(t.stale.fills(t.a, result.data(), mib));
  }
  EXPECT_TRUE(t.fresh.fills(t.b, outside, mib));
  graph.reset();
  t.resource.deallocate(t.b, outside, mib);
  if (!GetParam().frees_in_capture) t.resource.deallocate_sync(inside, mib);
}

TEST_P(conformance, its_use_elsewhere_leaves_a_capture_valid) {
  state& t = bench();
  const mapped_page target;
  const auto use = [&] {
    any_resource<> resource = GetParam().make();
    resource.deallocate(t.b, resource.allocate(t.b, mib), mib);
    resource.deallocate_sync(resource.allocate_sync(4 * mib), 4 * mib);
    EXPECT_THROW(static_cast<void>(resource.allocate(t.b, mib * gib)), out_of_memory);
  };
  capture active{t.a};
  t.stale.write(t.a, target.data(), mib);
  use();
  std::thread{[&] { EXPECT_NO_THROW(use()); }}.join();
  EXPECT_EQ(active.abandon(), CUDA_SUCCESS);
}

// Sizes and alignment

TEST_P(conformance, blocks_are_aligned_as_asked_and_apart) {
  state& t = bench();
  for (const std::size_t bytes : {1UL, 32UL, 255UL, 257UL, mib}) {
    std::map<char*, std::size_t> blocks;
    for (std::size_t alignment = 1; alignment <= 4 * mib; alignment *= 4) {
      void* const block = t.resource.allocate(t.a, bytes, alignment);
      EXPECT_EQ(as_address(block) % std::max(alignment, default_alignment), 0U) << alignment;
      t.fresh.write(t.a, block, bytes);
      EXPECT_TRUE(blocks.emplace(static_cast<char*>(block), alignment).second);
    }
    const char* end = nullptr;
    for (const auto& [block, alignment] : blocks) {
      EXPECT_GE(as_address(block), as_address(end));
      end = block + bytes;
      t.resource.deallocate(t.a, block, bytes, alignment);
    }
    void* const block = t.resource.allocate_sync(bytes, 2 * mib);
    EXPECT_EQ(as_address(block) % (2 * mib), 0U);
    t.resource.deallocate_sync(block, bytes, 2 * mib);
  }
}

TEST_P(conformance, an_alignment_must_be_a_power_of_two) {
  state& t = bench();
  for (const std::size_t alignment : {0UL, 3UL, 768UL}) {
    EXPECT_THROW(static_cast<void>(t.resource.allocate(t.a, 64, alignment)), std::invalid_argument);
    EXPECT_THROW(static_cast<void>(t.resource.allocate_sync(64, alignment)), std::invalid_argument);
  }
}

TEST_P(conformance, zero_bytes_gives_null_and_holds_nothing) {
  state& t = bench();
  EXPECT_EQ(t.resource.allocate(t.a, 0), nullptr);
  EXPECT_EQ(t.resource.allocate_sync(0, 4 * kib), nullptr);
  EXPECT_EQ(sim::memory().held_bytes, t.device_before.held_bytes);
  EXPECT_EQ(sim::pinned_memory().held_bytes, t.pinned_before.held_bytes);
  t.resource.deallocate(t.a, nullptr, 0);
  t.resource.deallocate_sync(nullptr, 0, 4 * kib);
}

// Lifetime and frees

TEST_P(conformance, a_copy_frees_a_block_and_may_die_under_pending_work) {
  state& t = bench();
  void* const block = t.resource.allocate(t.a, mib);
  any_resource<> copy = t.resource;
  EXPECT_TRUE(copy == t.resource);
  t.resource = {};
  const mapped_page result;
  const hold busy{t.a, briefly};
  t.fresh.write(t.a, block, mib);
  check(cu().memcpy_async(result.address(), as_address(block), mib, t.a));
  copy.deallocate(t.a, block, mib);
  copy = {};
  EXPECT_TRUE(t.fresh.fills(t.a, result.data(), mib));
}

TEST_P(conformance, a_forked_child_frees_without_calling_cuda) {
  if (!simulated()) GTEST_SKIP() << "only the simulator counts calls";
  state& t = bench();
  void* const ordered = t.resource.allocate(t.a, mib);
  void* const synchronous = t.resource.allocate_sync(mib);
  const pid_t child = fork();
  ASSERT_NE(child, -1);
  if (child == 0) {
    t.resource.deallocate(t.a, ordered, mib);
    t.resource.deallocate_sync(synchronous, mib);
    bool refused = false;
    try {
      static_cast<void>(t.resource.allocate(t.a, mib));
    } catch (const cuda_error&) {
      refused = true;
    }
    t.resource = {};
    _exit(refused && sim::calls_after_fork() == 0 ? 0 : 1);
  }
  int status = -1;
  EXPECT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
  t.resource.deallocate(t.a, ordered, mib);
  t.resource.deallocate_sync(synchronous, mib);
}

TEST_P(conformance, a_bad_free_is_reported_and_harms_nothing) {
  state& t = bench();
  const mapped_page foreign;
  void* const kept = t.resource.allocate(t.a, 4 * kib);
  void* const freed = t.resource.allocate(t.a, 4 * kib);
  t.stale.write(t.a, kept, 4 * kib);
  t.resource.deallocate(t.a, freed, 4 * kib);
  for (char* const bad :
       {static_cast<char*>(freed), static_cast<char*>(kept) + 256, foreign.data()}) {
    t.resource.deallocate(t.a, bad, 4 * kib);
    const std::vector<error_report> reports = t.reports.take();
    ASSERT_EQ(reports.size(), 1U);
    EXPECT_EQ(reports[0].kind, error_kind::invalid_free);
    EXPECT_EQ(reports[0].pointer, bad);
  }
  t.round_trip(t.a);
  EXPECT_TRUE(t.stale.fills(t.a, kept, 4 * kib));
  t.resource.deallocate(t.a, kept, 4 * kib);
}

}  // namespace millpond::test
