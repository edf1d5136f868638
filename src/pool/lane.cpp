#include "pool/lane.hpp"

namespace millpond {

block lane::remove_live(block& removed) noexcept {
  const block copy = removed;
  count_as_gone(copy);
  blocks_.erase(removed);
  return copy;
}

bool lane::fence(fence_timing timing) {
  if (!lacks_fence()) return true;
  if (!fences.record(name.handle, timing)) return false;
  close_fence();
  return true;
}

ticket lane::owe_fence() noexcept {
  owes_fence_ = true;
  eager_ = true;
  return {&fences, fences.next()};
}

fence_number lane::assume_fence() noexcept {
  const fence_number fence = fences.skip();
  close_fence();
  return fence;
}

void lane::set_young(bool young) noexcept {
  young_ = young;
  eager_ = young_ || owes_fence_;
}

std::vector<block> lane::list_live() const {
  std::vector<block> live;
  blocks_.for_each([&](const block& each) {
    if (!each.is_cached()) live.push_back(each);
  });
  return live;
}

void lane::close_fence() noexcept {
  open_fence_ = fences.next();
  loose_.clear();
  unfenced_bytes_ = 0;
  unfenced_blocks_ = {};
  owes_fence_ = false;
  eager_ = young_;
}

}  // namespace millpond
