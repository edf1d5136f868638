#pragma once

#include <atomic>
#include <deque>
#include <map>
#include <mutex>
#include <set>

#include "forwarding_allocator.hpp"

namespace millpond::torch {

using context = std::shared_ptr<c10::GatheredContext>;

/// What `torch.cuda.memory._record_memory_history` asks for, of the blocks that are millpond's.
class history {
 public:
  using action = api::TraceEntry::Action;

  struct event {
    action what;
    DeviceIndex device;
    std::size_t address;
    std::size_t bytes;
    cudaStream_t stream;
    context where;
    std::string note;
  };

  void configure(bool on, api::CreateContextFn recorder, std::size_t most_entries,
                 api::RecordContext when, bool clear, const std::vector<std::string>& skipped);
  void attach(api::AllocatorTraceTracker tracker);

  /// Whether anyone wants events.
  [[nodiscard]] bool is_wanted() const noexcept { return wanted_.load(std::memory_order_relaxed); }

  /// The call stack, if stacks are kept at this level. It can run Python, so hold no lock.
  [[nodiscard]] context gather(api::RecordContext level) const {
    return when_.load() >= level ? gather_.load()() : nullptr;
  }

  void add(event happened);

  /// Merges the events into the snapshot's, by time. Each block comes and goes with a segment of
  /// its own, since the viewer needs every block to lie in one.
  void merge_into(api::SnapshotInfo& snapshot);

  /// What this thread is compiling.
  static std::vector<std::string>& compile_contexts();

 private:
  std::atomic<bool> wanted_{false};
  std::atomic<api::RecordContext> when_{api::RecordContext::NEVER};
  /// Never null again once it is set, since another thread may be about to call it.
  std::atomic<api::CreateContextFn> gather_{nullptr};

  std::mutex mutex_;
  bool on_ = false;
  std::size_t most_entries_ = 1;
  std::set<action> skipped_;
  std::map<DeviceIndex, std::deque<api::TraceEntry>> entries_;
  std::shared_ptr<const std::vector<api::AllocatorTraceTracker>> trackers_;
  c10::ApproximateClockToUnixTimeConverter clock_;
};

}  // namespace millpond::torch
