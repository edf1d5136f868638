#pragma once

#include <memory>
#include <vector>

#include "check/checker.hpp"

// The checkers of the process. Those that are still listed at the exit get their last check then.
namespace millpond::checking {

void enlist(const std::shared_ptr<checker>& added);
void delist(const std::shared_ptr<checker>& ended) noexcept;
[[nodiscard]] std::vector<std::shared_ptr<checker>> all_checkers();

/// An exit from a signal handler may find locks held by the call that it interrupted, and then
/// checks nothing.
struct call_in_progress {
  call_in_progress() noexcept { ++on_this_thread; }
  call_in_progress(const call_in_progress&) = delete;
  call_in_progress& operator=(const call_in_progress&) = delete;
  ~call_in_progress() { --on_this_thread; }

  static inline constinit thread_local unsigned on_this_thread = 0;
};

}  // namespace millpond::checking
