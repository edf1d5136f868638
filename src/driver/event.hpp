#pragma once

#include <utility>

#include "driver/driver.hpp"

namespace millpond::driver {

/// An event without timing. It outlives the streams that it was recorded on.
class event {
 public:
  event() = default;
  /// One of the current context.
  [[nodiscard]] static event create();
  event(event&& other) noexcept : handle_{std::exchange(other.handle_, nullptr)} {}
  event& operator=(event&& other) noexcept {
    std::swap(handle_, other.handle_);
    return *this;
  }
  ~event();

  explicit operator bool() const noexcept { return handle_ != nullptr; }

  /// The stream is of the event's context, which is current.
  void record(CUstream stream) { check(api.event_record(handle_, stream), "cuEventRecord"); }

  /// Makes the stream wait. Its context is current, and may be another than the event's.
  void hold_back(CUstream stream) const {
    check(api.stream_wait_event(stream, handle_, 0), "cuStreamWaitEvent");
  }

  // These two need a `relaxed_capture_scope`.
  [[nodiscard]] bool has_passed() const;
  void synchronize() const { check(api.event_synchronize(handle_), "cuEventSynchronize"); }

 private:
  CUevent handle_ = nullptr;
};

}  // namespace millpond::driver
