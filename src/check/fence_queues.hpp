#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>

#include "driver/event.hpp"
#include "order/stream_identity.hpp"

namespace millpond::checking {

/// A stream of the pool's context that takes work now, and doesn't capture.
struct open_stream {
  CUstream handle = nullptr;
  stream_id id = stream_id::none;
};

/// A point on a stream. Unlike the core's fences each has an event, so it never covers later work.
struct fence {
  [[nodiscard]] bool has_passed() const noexcept { return event == nullptr; }

  /// Whether what is queued on `other` from now on comes after it.
  [[nodiscard]] bool precedes(open_stream other) const noexcept {
    return has_passed() || stream == other.id;
  }

  void hold_back(open_stream waiter) const {
    if (!precedes(waiter)) event->hold_back(waiter.handle);
  }

  stream_id stream = stream_id::none;
  /// Shared, so that a thread can wait for it under no lock.
  std::shared_ptr<const driver::event> event;
};

using shared_fence = std::shared_ptr<fence>;

/// The fences that are not known to have passed, by stream. It needs a `call_scope`.
class fence_queues {
 public:
  /// `then` is called once, with whether the fence was seen to pass. It must not throw.
  shared_fence record(open_stream on, std::function<void(bool passed)> then = {});

  void poll();

  /// Stops watching them all, once `last` has been made to wait for them.
  void abandon(open_stream last);

  [[nodiscard]] bool is_empty() const noexcept { return queues_.empty(); }

 private:
  struct entry {
    shared_fence point;
    std::function<void(bool)> then;
  };

  std::map<stream_id, std::deque<entry>> queues_;
};

}  // namespace millpond::checking
