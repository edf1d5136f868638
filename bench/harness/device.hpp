#pragma once

// The harness's way to the GPU. Each program links one of two definitions: the peers' uses the CUDA
// runtime, so that they don't load libmillpond, and millpond's also works on the simulator.

#include <cstddef>
#include <memory>
#include <string>

#include <millpond/device.hpp>
#include <millpond/stream_ref.hpp>

namespace millpond::bench {

/// Everything runs on this device; `CUDA_VISIBLE_DEVICES` chooses which GPU it is.
inline constexpr device_id device{0};

[[nodiscard]] std::string device_name();
[[nodiscard]] driver_info device_driver();
[[nodiscard]] std::size_t device_free_bytes();

/// Makes the device's context current, as it is in a thread that launches kernels.
void enter_device();

using owned_stream = std::shared_ptr<CUstream_st>;

/// The stream is non-blocking.
[[nodiscard]] owned_stream make_stream();

}  // namespace millpond::bench
