#include "check/fence_queues.hpp"

namespace millpond::checking {

shared_fence fence_queues::record(open_stream on, std::function<void(bool)> then) {
  auto event = std::make_shared<driver::event>(driver::event::create());
  event->record(on.handle);
  auto point = std::make_shared<fence>(fence{on.id, std::move(event)});
  queues_[on.id].push_back({point, std::move(then)});
  return point;
}

void fence_queues::poll() {
  for (auto& [stream, queue] : queues_) {
    for (; !queue.empty() && queue.front().point->event->has_passed(); queue.pop_front()) {
      queue.front().point->event.reset();
      if (queue.front().then) queue.front().then(true);
    }
  }
  std::erase_if(queues_, [](const auto& each) { return each.second.empty(); });
}

void fence_queues::abandon(open_stream last) {
  for (auto& [stream, queue] : queues_) {
    if (!queue.empty()) queue.back().point->hold_back(last);
    for (; !queue.empty(); queue.pop_front()) {
      if (queue.front().then) queue.front().then(false);
    }
  }
  queues_.clear();
}

}  // namespace millpond::checking
