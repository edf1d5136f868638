#pragma once

#include "driver/driver.hpp"

namespace millpond::driver {

/// Null where the thread has none.
inline CUcontext current_context() {
  CUcontext context = nullptr;
  check(api.ctx_get_current(&context), "cuCtxGetCurrent");
  return context;
}

/// Makes a context current, and restores the caller's.
class context_scope {
 public:
  explicit context_scope(CUcontext context) : pushed_{current_context() != context} {
    if (pushed_) check(api.ctx_push_current(context), "cuCtxPushCurrent");
  }
  context_scope(const context_scope&) = delete;
  context_scope& operator=(const context_scope&) = delete;
  ~context_scope() {
    CUcontext popped = nullptr;
    if (pushed_) check_or_report(api.ctx_pop_current(&popped), "cuCtxPopCurrent");
  }

 private:
  bool pushed_;
};

/// Lets this thread query events and take memory without ruining a capture, its own or another's.
class relaxed_capture_scope {
 public:
  relaxed_capture_scope() { check(api.exchange_capture_mode(&mode_), call); }
  relaxed_capture_scope(const relaxed_capture_scope&) = delete;
  relaxed_capture_scope& operator=(const relaxed_capture_scope&) = delete;
  ~relaxed_capture_scope() { check_or_report(api.exchange_capture_mode(&mode_), call); }

 private:
  static constexpr const char* call = "cuThreadExchangeStreamCaptureMode";

  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

/// Both of the above: what any driver call off the warm path runs under.
class call_scope {
 public:
  explicit call_scope(CUcontext context) : context_{context} {}

 private:
  context_scope context_;
  relaxed_capture_scope relaxed_;
};

}  // namespace millpond::driver
