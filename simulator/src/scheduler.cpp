#include "scheduler.hpp"

#include <algorithm>
#include <limits>
#include <utility>

namespace millpond::simulator {
namespace {

using timeline_ptr = std::shared_ptr<timeline>;

void wake(std::multimap<std::uint64_t, timeline_ptr>& sleepers, std::uint64_t up_to,
          std::vector<timeline_ptr>& ready) {
  while (!sleepers.empty() && sleepers.begin()->first <= up_to) {
    ready.push_back(std::move(sleepers.begin()->second));
    sleepers.erase(sleepers.begin());
  }
}

std::uint64_t saturating_sum(std::uint64_t a, std::uint64_t b) {
  return a + std::min(b, std::numeric_limits<std::uint64_t>::max() - a);
}

}  // namespace

bool milestone::reached() const { return line == nullptr || line->ended >= position; }

milestone scheduler::end_of(const timeline_ptr& line) {
  return {line, line->ended + line->pending.size()};
}

void scheduler::queue_wait(const timeline_ptr& line, const milestone& after) {
  if (!after.reached() && after.line != line) queue(line, {after, 0, nullptr});
}

void scheduler::queue_work(const timeline_ptr& line, std::uint64_t lag, effect on_end) {
  advance(1);
  queue(line, {{}, saturating_sum(step_, lag), std::move(on_end)});
}

milestone scheduler::make_gate() { return {std::make_shared<timeline>(), 1}; }

void scheduler::open(const milestone& gate) {
  gate.line->ended = gate.position;
  ready_.push_back(gate.line);
  run_ready();
}

void scheduler::advance(std::uint64_t steps) {
  step_ = saturating_sum(step_, steps);
  wake(timers_, step_, ready_);
  run_ready();
}

void scheduler::hurry(const milestone& target) {
  mark_awaited(target);
  run_ready();
}

void scheduler::mark_awaited(const milestone& target) {
  if (target.reached() || target.line->awaited >= target.position) return;
  target.line->awaited = target.position;
  ready_.push_back(target.line);
}

void scheduler::queue(const timeline_ptr& line, timeline::task task) {
  line->pending.push_back(std::move(task));
  run(line);
  run_ready();
}

void scheduler::run_ready() {
  while (!ready_.empty()) {
    const timeline_ptr line = std::move(ready_.back());
    ready_.pop_back();
    run(line);
  }
}

void scheduler::run(const timeline_ptr& line) {
  while (!line->pending.empty() && !must_wait(line, line->pending.front())) {
    if (const effect& on_end = line->pending.front().on_end) on_end();
    line->pending.pop_front();
    ++line->ended;
  }
  wake(line->waiters, line->ended, ready_);
}

bool scheduler::must_wait(const timeline_ptr& line, timeline::task& task) {
  const bool awaited = line->ended < line->awaited;
  if (!task.after.reached()) {
    if (awaited) mark_awaited(task.after);
    if (!std::exchange(task.parked, true)) {
      task.after.line->waiters.emplace(task.after.position, line);
    }
    return true;
  }
  if (awaited || task.due_step <= step_) return false;
  if (!std::exchange(task.parked, true)) timers_.emplace(task.due_step, line);
  return true;
}

}  // namespace millpond::simulator
