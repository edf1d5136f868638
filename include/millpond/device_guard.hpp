#pragma once

#include <millpond/detail/export.hpp>
#include <millpond/device.hpp>
#include <millpond/stream_ref.hpp>

namespace millpond {

/// Makes a device current on this thread, for the runtime and the driver API alike, and in the end
/// restores exactly what was current before: another device, a context of the user's, or none.
/// At exit and in a forked child it does nothing.
class MILLPOND_EXPORT device_guard {
 public:
  /// Throws `std::invalid_argument` for an unknown device, or `cuda_error`.
  explicit device_guard(device_id device);
  device_guard(const device_guard&) = delete;
  device_guard& operator=(const device_guard&) = delete;
  ~device_guard();

 private:
  bool pushed_ = false;
};

/// The stream's device; for a default-stream handle, `current_device()`. The stream may be
/// capturing. Throws `cuda_error`.
[[nodiscard]] MILLPOND_EXPORT device_id device_of(stream_ref stream);

}  // namespace millpond
