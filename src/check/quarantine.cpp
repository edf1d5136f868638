#include "check/quarantine.hpp"

#include <algorithm>

namespace millpond::checking {
namespace {

// Bounds the search for a block that may leave.
constexpr std::size_t most_sealed_blocks = 8192;

bool is_ready(const guarded_block& block, open_stream on) {
  return std::ranges::all_of(block.fences, [&](const auto& each) { return each->precedes(on); });
}

}  // namespace

void quarantine::admit(const shared_block& block, open_stream on) {
  if (is_ready(*block, on)) return seal(block, on);
  block->fences.push_back(fences_.record(on));
  shared_.push_back(block);
  shared_bytes_ += block->outer_bytes();
}

void quarantine::seal(const shared_block& block, open_stream on) {
  if (checks_ != nullptr) {
    checks_->check_guards(block, on);
    // Even a failure below may have overwritten them.
    block->guard_pattern = 0;
    inspector::poison(*block, on);
  }
  if (block->outer_bytes() > most_bytes_) return hand_over(*block, on);
  block->fences = {fences_.record(on)};
  sealed_.push_back(block);
  sealed_bytes_ += block->outer_bytes();
}

void quarantine::hand_over(guarded_block& block, open_stream on) noexcept {
  block.fences.clear();
  core_.deallocate(on.handle, block.outer_pointer(), block.outer_bytes(), guard_bytes);
  ++releases_;
}

void quarantine::tidy(open_stream on) {
  for (auto next = shared_.begin(); next != shared_.end();) {
    if (!is_ready(**next, on)) {
      ++next;
      continue;
    }
    const shared_block block = *next;
    next = shared_.erase(next);
    shared_bytes_ -= block->outer_bytes();
    try {
      seal(block, on);
    } catch (...) {
      hand_over(*block, on);
      throw;
    }
  }
  release_ready_above(most_bytes_, on);
}

void quarantine::release_ready(open_stream on) {
  tidy(on);
  release_ready_above(0, on);
}

void quarantine::release_ready_above(std::size_t keep, open_stream on) {
  auto next = sealed_.begin();
  while (next != sealed_.end() && (sealed_bytes_ > keep || sealed_.size() > most_sealed_blocks)) {
    const auto oldest = next++;
    if (!is_ready(**oldest, on)) continue;
    if (checks_ != nullptr) checks_->check_poison(*oldest, on);
    sealed_bytes_ -= (*oldest)->outer_bytes();
    hand_over(**oldest, on);
    sealed_.erase(oldest);
  }
}

void quarantine::release_largest(open_stream on) {
  if (const shared_block block = largest()) follow(*block, on);
  release_ready(on);
}

void quarantine::release_all(open_stream on) {
  for (const block_list* list : {&sealed_, &shared_}) {
    for (const shared_block& block : *list) follow(*block, on);
  }
  release_ready(on);
}

// Makes the block ready for the stream, and no sooner for any other.
void quarantine::follow(guarded_block& block, open_stream on) {
  for (const shared_fence& each : block.fences) each->hold_back(on);
  block.fences = {fences_.record(on)};
}

std::shared_ptr<const driver::event> quarantine::awaited() const {
  if (const shared_block block = largest()) {
    for (const shared_fence& each : block->fences) {
      if (!each->has_passed()) return each->event;
    }
  }
  return nullptr;
}

shared_block quarantine::largest() const {
  shared_block found;
  for (const block_list* list : {&sealed_, &shared_}) {
    for (const shared_block& block : *list) {
      if (found == nullptr || block->bytes > found->bytes) found = block;
    }
  }
  return found;
}

}  // namespace millpond::checking
