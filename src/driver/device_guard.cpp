#include <millpond/device_guard.hpp>

#include "driver/scopes.hpp"
#include "driver/stream.hpp"

namespace millpond {

device_guard::device_guard(device_id device) : device_guard{device, stream_ref::legacy()} {}

device_guard::device_guard(device_id device, stream_ref stream) {
  if (driver::closed()) return;
  CUcontext context = driver::is_default_stream(stream.get()) ? driver::primary_context(device)
                                                              : driver::context_of(stream.get());
  if (driver::current_context() == context) return;
  driver::check(driver::api.ctx_push_current(context), "cuCtxPushCurrent");
  pushed_ = true;
}

device_guard::~device_guard() {
  if (!pushed_ || driver::closed()) return;
  CUcontext popped = nullptr;
  driver::check_or_report(driver::api.ctx_pop_current(&popped), "cuCtxPopCurrent");
}

[[gnu::hot]] device_id device_of(stream_ref stream) {
  // Every container and Thrust policy asks, and the long way takes six calls.
  if (driver::load() == 1) return device_id{0};
  if (driver::is_default_stream(stream.get())) return current_device();
  const driver::context_scope scope{driver::context_of(stream.get())};
  return current_device();
}

}  // namespace millpond
