#include "record/flight_window.hpp"

#include <algorithm>
#include <vector>

namespace millpond::tracing {

void flight_window::add(const event& row) {
  recent_.push_back(row);
  ++unwritten_;
  ++since_rewrite_;
  if (recent_.size() <= capacity_) return;
  event& oldest = recent_.front();
  // By these two a reader tells the older blocks from the window.
  oldest.held = unknown_held;
  oldest.thread = 0;
  if (oldest.what == action::allocate) older_blocks_.insert_or_assign(oldest.pointer, oldest);
  if (oldest.what == action::free) older_blocks_.erase(oldest.pointer);
  recent_.pop_front();
}

// A program that spills fails again and again, so the file is begun anew only once per window.
void flight_window::write_to(row_writer& rows) {
  if (since_rewrite_ > capacity_) {
    std::vector<const event*> blocks;
    blocks.reserve(older_blocks_.size());
    for (const auto& each : older_blocks_) blocks.push_back(&each.second);
    std::ranges::sort(blocks, {}, &event::time);
    rows.start_over();
    for (const event* const each : blocks) rows.add(*each);
    unwritten_ = recent_.size();
    since_rewrite_ = 0;
  }
  for (; unwritten_ != 0; --unwritten_) rows.add(recent_[recent_.size() - unwritten_]);
}

}  // namespace millpond::tracing
