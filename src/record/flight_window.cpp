#include "record/flight_window.hpp"

#include <algorithm>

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
  if (oldest.what == action::free) {
    const auto block = older_blocks_.extract(oldest.pointer);
    if (block && block.mapped().time <= written_until_ && oldest.time > written_until_) {
      missed_frees_.push_back(oldest);
    }
  }
  recent_.pop_front();
}

// A program that spills fails again and again, so the file is begun anew only once per window.
void flight_window::write_to(row_writer& rows) {
  if (unwritten_ == 0) return;
  if (may_start_over_ && since_rewrite_ > capacity_) {
    rows.start_over();
    missed_frees_.clear();
    written_until_ = {};
    unwritten_ += since_rewrite_;
    since_rewrite_ = 0;
  }
  if (unwritten_ > recent_.size()) write_older_rows(rows);
  unwritten_ = std::min(unwritten_, recent_.size());
  for (; unwritten_ != 0; --unwritten_) rows.add(recent_[recent_.size() - unwritten_]);
  missed_frees_.clear();
  written_until_ = recent_.back().time;
}

// What it takes to get from the file's live blocks to those at the start of the window.
void flight_window::write_older_rows(row_writer& rows) const {
  std::vector<const event*> older;
  older.reserve(missed_frees_.size() + older_blocks_.size());
  for (const event& each : missed_frees_) older.push_back(&each);
  for (const auto& [pointer, each] : older_blocks_) {
    if (each.time > written_until_) older.push_back(&each);
  }
  std::ranges::sort(older, {}, &event::time);
  for (const event* const each : older) rows.add(*each);
}

}  // namespace millpond::tracing
