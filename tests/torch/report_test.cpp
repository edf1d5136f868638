// Statistics, snapshots, history and the profiler.

#include <c10/util/ThreadLocalDebugInfo.h>

#include "fixture.hpp"

namespace millpond::test {
namespace {

using action = api::TraceEntry::Action;

// Sizes that PyTorch's own allocator doesn't round up to the rest of a segment.
std::vector<std::int64_t> figures_of_a_run() {
  std::vector<std::int64_t> figures;
  const auto note = [&] {
    const api::DeviceStats stats = api::getDeviceStats(0);
    for (const auto& column : {stats.allocation, stats.active, stats.allocated_bytes,
                               stats.active_bytes, stats.requested_bytes}) {
      for (const auto& each : column) {
        figures.insert(figures.end(), {each.current, each.peak, each.allocated, each.freed});
      }
    }
  };
  std::vector<tensor> tensors;
  for (const std::size_t bytes : {std::size_t{1}, kib + 1, mib, mib + 1, 5 * mib, 64 * mib}) {
    tensors.push_back(filled(bytes));
    tensors.push_back((use_mem_pool{{0, bytes}}, filled(bytes)));
    note();
  }
  for (; !tensors.empty(); note()) {
    tensors.pop_back();
    if (tensors.size() == 8) api::resetPeakStats(0);
    if (tensors.size() == 4) api::resetAccumulatedStats(0);
  }
  return figures;
}

std::shared_ptr<c10::GatheredContext> gather_stack() {
  return std::make_shared<c10::GatheredContext>();
}

std::vector<action> actions_of(const api::SnapshotInfo& snapshot) {
  std::vector<action> actions;
  for (const api::TraceEntry& each : snapshot.device_traces[0]) {
    if (each.action_ != action::SNAPSHOT) actions.push_back(each.action_);
  }
  return actions;
}

struct profiler final : c10::MemoryReportingInfoBase {
  void reportMemoryUsage(void* /*pointer*/, std::int64_t bytes, std::size_t /*allocated*/,
                         std::size_t /*reserved*/, c10::Device /*device*/) override {
    changes.push_back(bytes);
  }
  [[nodiscard]] bool memoryProfilingEnabled() const override { return true; }

  std::vector<std::int64_t> changes;
};

TEST_F(torch_native, statistics_equal_the_native_allocators_for_the_same_calls) {
  start_cuda();
  const std::vector<std::int64_t> natively = figures_of_a_run();
  api::emptyCache();
  ASSERT_STREQ(millpond_torch_install(), nullptr);
  EXPECT_EQ(figures_of_a_run(), natively);
}

TEST_F(torch_backend, a_peak_covers_private_and_ordinary_tensors_that_live_together) {
  filled(50 * mib);
  const tensor plain = filled(30 * mib);
  {
    const use_mem_pool diverted{{0, 1}};
    filled(40 * mib);
  }
  filled(10 * mib);
  EXPECT_EQ(peak_allocated(), 70 * mib);
  api::resetPeakStats(0);
  EXPECT_EQ(peak_allocated(), 30 * mib);
}

TEST_F(torch_backend, reserved_bytes_are_what_the_pool_holds) {
  filled(300 * mib);
  const std::size_t most = sim::memory().held_bytes;
  EXPECT_EQ(reserved(), most);
  api::emptyCache();
  auto figures = api::getDeviceStats(0).reserved_bytes[0];
  EXPECT_EQ(figures.current, 0);
  EXPECT_EQ(figures.peak, std::int64_t(most));
  EXPECT_EQ(figures.freed, std::int64_t(most));
  api::resetPeakStats(0);
  api::resetAccumulatedStats(0);
  figures = api::getDeviceStats(0).reserved_bytes[0];
  EXPECT_EQ(figures.peak + figures.allocated + figures.freed, 0);
  EXPECT_THROW(api::getDeviceStats(2), c10::Error);
}

TEST_F(torch_backend, a_failure_that_pytorch_finds_in_a_private_pool_is_counted) {
  api::setMemoryFraction(0.25, 0);
  const use_mem_pool diverted{{0, 1}};
  EXPECT_THROW(filled(300 * mib), c10::OutOfMemoryError);
  EXPECT_EQ(api::getDeviceStats(0).num_ooms, 1);
}

TEST_F(torch_backend, a_snapshot_adds_up_to_the_statistics) {
  filled(200 * mib);
  const tensor plain = filled(1000);
  const tensor pooled = (use_mem_pool{{0, 1}}, filled(3 * mib));
  std::size_t total = 0;
  std::size_t in_use = 0;
  for (const api::SegmentInfo& segment : api::snapshot().segments) {
    std::size_t tiled = 0;
    for (const api::BlockInfo& block : segment.blocks) tiled += block.size;
    EXPECT_EQ(tiled, segment.total_size);
    total += segment.total_size;
    in_use += segment.allocated_size;
  }
  EXPECT_EQ(total, reserved());
  EXPECT_EQ(in_use, allocated());
}

TEST_F(torch_backend, a_history_has_both_kinds_of_block_in_order_with_their_stacks) {
  api::recordHistory(true, &gather_stack, 100, api::RecordContext::ALL, false, {});
  api::setUserMetadata("step 1");
  // Events within a microsecond of each other have no order.
  const auto pause = [] { std::this_thread::sleep_for(std::chrono::milliseconds{2}); };
  tensor plain = filled(1000);
  pause();
  const tensor pooled = (use_mem_pool{{0, 1}}, filled(mib));
  pause();
  plain.clear();
  EXPECT_THROW(filled(2 * gib), c10::OutOfMemoryError);
  const api::SnapshotInfo snapshot = api::snapshot();
  EXPECT_EQ(actions_of(snapshot),
            (std::vector{action::SEGMENT_ALLOC, action::ALLOC, action::SEGMENT_ALLOC, action::ALLOC,
                         action::FREE_REQUESTED, action::FREE_COMPLETED, action::SEGMENT_FREE,
                         action::OOM}));
  for (const api::TraceEntry& each : snapshot.device_traces[0]) {
    EXPECT_NE(each.context_, nullptr);
    EXPECT_EQ(each.user_metadata_, "step 1");
  }
  api::recordHistory(false, nullptr, 1, api::RecordContext::NEVER, false, {});
  filled(1000);
  EXPECT_TRUE(actions_of(api::snapshot()).empty());
}

TEST_F(torch_backend, a_history_keeps_the_newest_entries_that_are_not_skipped) {
  api::recordHistory(true, nullptr, 2, api::RecordContext::NEVER, false,
                     {"free_requested", "segment_alloc", "segment_free"});
  for (int step = 0; step < 5; ++step) filled(1000);
  EXPECT_EQ(actions_of(api::snapshot()), (std::vector{action::ALLOC, action::FREE_COMPLETED}));
}

TEST_F(torch_backend, a_tracker_that_throws_leaks_no_block) {
  api::attachAllocatorTraceTracker([](const api::TraceEntry& entry) {
    if (entry.action_ == action::ALLOC) throw std::domain_error{"refused"};
  });
  EXPECT_THROW(filled(mib), std::domain_error);
  EXPECT_EQ(default_pool().usage().live_bytes + allocated(), 0U);
}

TEST_F(torch_backend, the_profiler_hears_of_each_block_once) {
  const auto listener = std::make_shared<profiler>();
  const c10::DebugInfoGuard profiling{c10::DebugInfoKind::PROFILER_STATE, listener};
  filled(1000);
  const use_mem_pool diverted{{0, 1}};
  filled(2000);
  EXPECT_EQ(listener->changes, (std::vector<std::int64_t>{1024, -1024, 2048, -2048}));
}

}  // namespace
}  // namespace millpond::test
