#include "pool/lane_directory.hpp"

#include <mutex>

namespace millpond {

lane_directory::lane_directory(heap& ranges, merge_rule rule) : ranges_{ranges}, rule_{rule} {}

lane* lane_directory::find(stream_id id) noexcept {
  const auto found = by_stream_.find(id);
  if (found == by_stream_.end()) return nullptr;
  by_id_[slot_of(id)].store(found->second, std::memory_order_release);
  return found->second;
}

lane* lane_directory::find_last(const stream_name& name, CUcontext context) const noexcept {
  const auto found = std::find_if(bound_.rbegin(), bound_.rend(), [&](const lane* each) {
    return each->name == name && each->fences.context() == context;
  });
  return found != bound_.rend() ? *found : nullptr;
}

lane* lane_directory::owner_of(const range& free) const noexcept {
  const auto index = static_cast<std::size_t>(free.owner);
  return index < all_.size() ? all_[index].get() : nullptr;
}

lane& lane_directory::bind(stream_id id, CUstream handle, CUcontext context) {
  if (unbound_.empty()) {
    auto made = std::make_unique<lane>();
    made->owner = ranges_.add_owner(rule_);
    const auto index = static_cast<std::size_t>(made->owner);
    all_.resize(std::max(all_.size(), index + 1));
    // With room for every lane in both lists, moving one between them can't throw.
    bound_.reserve(all_.capacity());
    unbound_.reserve(all_.capacity());
    unbound_.push_back(made.get());
    all_[index] = std::move(made);
  }
  lane& fresh = *unbound_.back();
  by_stream_.emplace(id, &fresh);
  unbound_.pop_back();
  bound_.push_back(&fresh);

  const std::lock_guard lock{fresh.lock};
  fresh.id = id;
  fresh.name = stream_name{handle};
  fresh.fences.restart(context);
  by_id_[slot_of(id)].store(&fresh, std::memory_order_release);
  advertise(fresh);
  return fresh;
}

void lane_directory::unbind(lane& retired) noexcept {
  by_stream_.erase(retired.id);
  std::erase(bound_, &retired);
  unbound_.push_back(&retired);
  retired.id = stream_id::none;
  retired.direct = nullptr;
  retired.fences.restart(nullptr);
}

void lane_directory::advertise(lane& found) noexcept {
  CUstream handle = found.name.handle;
  // Threads would be sent to each other's lanes, and fight over the cache lines.
  if (handle == CU_STREAM_PER_THREAD) return;
  handle_slot& slot = by_handle_[slot_of(handle)];
  const lane* const present = slot.found.load(std::memory_order_relaxed);
  if (present != nullptr && present->direct != nullptr) return;
  slot.handle = handle;
  slot.found.store(&found, std::memory_order_release);
}

fence_number lane_directory::fences_passed() const noexcept {
  fence_number count = 0;
  for (const auto& each : all_) count += each ? each->fences.passed() : 0;
  return count;
}

std::uint64_t lane_directory::events_recorded() const noexcept {
  std::uint64_t count = 0;
  for (const auto& each : all_) count += each ? each->fences.events_recorded() : 0;
  return count;
}

}  // namespace millpond
