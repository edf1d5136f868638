#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <unordered_map>
#include <vector>

#include "heap/heap.hpp"
#include "pool/lane.hpp"

namespace millpond {

/// Finds a stream's lane. The two guesses need no lock and may be wrong; the rest needs the pool's.
class lane_directory {
 public:
  lane_directory(heap& ranges, merge_rule rule);

  /// The lane that last had this handle, or null.
  [[nodiscard]] lane* guess(CUstream handle) const noexcept {
    const handle_slot& slot = by_handle_[slot_of(handle)];
    return slot.handle == handle ? slot.found.load(std::memory_order_acquire) : nullptr;
  }
  [[nodiscard]] lane* guess(stream_id id) const noexcept {
    return by_id_[slot_of(id)].load(std::memory_order_acquire);
  }

  /// Null if the stream has none.
  [[nodiscard]] lane* find(stream_id id) noexcept;
  /// The lane of the newest stream that had this name. That stream may be gone.
  [[nodiscard]] lane* find_last(const stream_name& name, CUcontext context) const noexcept;
  /// Null for an owner that is no lane.
  [[nodiscard]] lane* owner_of(const range& free) const noexcept;

  /// Gives the stream an empty lane.
  lane& bind(stream_id id, CUstream handle, CUcontext context);
  /// The lane is empty and locked, and all its fences have passed.
  void unbind(lane& retired) noexcept;
  /// Makes `guess(handle)` find the lane, unless a direct lane has the place.
  void advertise(lane& found) noexcept;

  /// The lanes that have a stream, oldest first.
  [[nodiscard]] const std::vector<lane*>& bound() const noexcept { return bound_; }
  [[nodiscard]] fence_number fences_passed() const noexcept;
  [[nodiscard]] std::uint64_t events_recorded() const noexcept;

 private:
  static constexpr unsigned slot_bits = 10;
  static constexpr std::size_t slots = std::size_t{1} << slot_bits;

  struct handle_slot {
    relaxed<CUstream> handle;
    std::atomic<lane*> found{nullptr};
  };

  static std::size_t slot_of(CUstream handle) noexcept {
    constexpr std::uint64_t golden_ratio = 0x9e37'79b9'7f4a'7c15;
    return reinterpret_cast<std::uintptr_t>(handle) * golden_ratio >> (64 - slot_bits);
  }
  // Ids are handed out in a row, so streams of one age don't collide.
  static std::size_t slot_of(stream_id id) noexcept { return static_cast<std::size_t>(id) % slots; }

  std::array<handle_slot, slots> by_handle_;
  std::array<std::atomic<lane*>, slots> by_id_{};
  heap& ranges_;
  merge_rule rule_;
  std::unordered_map<stream_id, lane*> by_stream_;
  std::vector<lane*> bound_;
  std::vector<lane*> unbound_;
  /// Indexed by owner.
  std::vector<std::unique_ptr<lane>> all_;
};

}  // namespace millpond
