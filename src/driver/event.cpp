#include "driver/event.hpp"

#include <optional>

#include "driver/scopes.hpp"
#include "support/faults.hpp"

namespace millpond::driver {

event event::create() {
  const relaxed_capture_scope relaxed;
  event made;
  check(api.event_create(&made.handle_, CU_EVENT_DISABLE_TIMING), "cuEventCreate");
  return made;
}

event::~event() {
  if (handle_ == nullptr || closed()) return;
  std::optional<relaxed_capture_scope> relaxed;
  try {
    relaxed.emplace();
  } catch (...) {
    report_current_exception();
  }
  const CUresult result = api.event_destroy(handle_);
  if (result != CUDA_ERROR_CONTEXT_IS_DESTROYED) check_or_report(result, "cuEventDestroy");
}

bool event::has_passed() const {
  const CUresult result = api.event_query(handle_);
  if (result == CUDA_ERROR_NOT_READY) return false;
  // A context takes its work with it.
  if (result != CUDA_ERROR_CONTEXT_IS_DESTROYED) check(result, "cuEventQuery");
  return true;
}

}  // namespace millpond::driver
