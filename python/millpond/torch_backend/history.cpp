#include "history.hpp"

#include <algorithm>

#include "lease.hpp"

namespace millpond::torch {

void history::configure(bool on, api::CreateContextFn recorder, std::size_t most_entries,
                        api::RecordContext when, bool clear,
                        const std::vector<std::string>& skipped) {
  const std::lock_guard lock{mutex_};
  skipped_.clear();
  for (const std::string& name : skipped) {
    skipped_.insert(c10::CachingDeviceAllocator::parseTraceEntryAction(name));
  }
  if (recorder != nullptr) gather_ = recorder;
  when_ = on && recorder != nullptr ? when : api::RecordContext::NEVER;
  on_ = on;
  most_entries_ = std::max<std::size_t>(most_entries, 1);
  if (clear || !on) entries_.clear();
  wanted_ = on || trackers_ != nullptr;
}

void history::attach(api::AllocatorTraceTracker tracker) {
  const std::lock_guard lock{mutex_};
  auto more = std::make_shared<std::vector<api::AllocatorTraceTracker>>();
  if (trackers_ != nullptr) *more = *trackers_;
  more->push_back(std::move(tracker));
  trackers_ = std::move(more);
  wanted_ = true;
}

void history::add(event happened) {
  const std::vector<std::string>& compiling = compile_contexts();
  const api::TraceEntry entry{happened.what,
                              happened.device,
                              happened.address,
                              happened.bytes,
                              happened.stream,
                              {0, 0},
                              c10::getApproximateTime(),
                              when_ >= api::RecordContext::ALLOC ? happened.where : nullptr,
                              compiling.empty() ? "N/A" : compiling.back(),
                              std::move(happened.note)};
  std::unique_lock lock{mutex_};
  if (on_ && !skipped_.contains(happened.what)) {
    std::deque<api::TraceEntry>& kept = entries_[happened.device];
    kept.push_back(entry);
    while (kept.size() > most_entries_) kept.pop_front();
  }
  const auto trackers = trackers_;
  lock.unlock();
  if (trackers == nullptr) return;
  for (const api::AllocatorTraceTracker& tracker : *trackers) tracker(entry);
}

void history::merge_into(api::SnapshotInfo& snapshot) {
  const std::lock_guard lock{mutex_};
  if (entries_.empty()) return;
  const auto nanoseconds = clock_.makeConverter();
  for (const auto& [device, kept] : entries_) {
    std::vector<api::TraceEntry>& trace = snapshot.device_traces.at(device);
    const auto natives = std::ssize(trace);
    for (api::TraceEntry entry : kept) {
      entry.time_.t_ = nanoseconds(entry.time_.approx_t_) / 1000;
      const auto add_segment = [&](action what) {
        if (skipped_.contains(what)) return;
        api::TraceEntry& segment = trace.emplace_back(entry);
        segment.action_ = what;
        segment.size_ = rounded(entry.size_);
      };
      if (entry.action_ == action::ALLOC) add_segment(action::SEGMENT_ALLOC);
      trace.push_back(entry);
      if (entry.action_ == action::FREE_COMPLETED) add_segment(action::SEGMENT_FREE);
    }
    // Not a sort: each list must keep its order, whatever the clocks of its threads said.
    std::vector<api::TraceEntry> merged;
    merged.reserve(trace.size());
    auto native = trace.begin();
    for (auto own = trace.begin() + natives; own != trace.end(); ++own) {
      for (; native != trace.begin() + natives && native->time_.t_ <= own->time_.t_; ++native) {
        merged.push_back(*native);
      }
      merged.push_back(*own);
    }
    merged.insert(merged.end(), native, trace.begin() + natives);
    trace = std::move(merged);
  }
}

std::vector<std::string>& history::compile_contexts() {
  thread_local std::vector<std::string> contexts;
  return contexts;
}

}  // namespace millpond::torch
