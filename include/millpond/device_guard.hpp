#pragma once

#include <millpond/detail/export.hpp>
#include <millpond/device.hpp>
#include <millpond/stream_ref.hpp>

namespace millpond {
namespace detail {
class stream_guard;
}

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
  friend class detail::stream_guard;
  device_guard(device_id device, stream_ref stream);

  bool pushed_ = false;
};

/// Makes current the context in which work can be queued on the stream: its own, or for a
/// default-stream handle the device's primary one.
class detail::stream_guard {
 public:
  stream_guard(device_id device, stream_ref stream) : guard_{device, stream} {}

 private:
  device_guard guard_;
};

/// The stream's device; for a default-stream handle, `current_device()`. The stream may be
/// capturing. Throws `cuda_error`.
[[nodiscard]] MILLPOND_EXPORT device_id device_of(stream_ref stream);

}  // namespace millpond
