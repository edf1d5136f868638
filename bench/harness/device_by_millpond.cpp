#include <cuda_runtime_api.h>

#include <millpond/stream.hpp>

#include "harness/device.hpp"
#include "harness/machine.hpp"

namespace millpond::bench {

std::string device_name() { return describe_device(device).name; }

driver_info device_driver() { return describe_driver(); }

std::size_t device_free_bytes() { return describe_device(device).free_bytes; }

void enter_device() {
  // The CUDA runtime can't see the simulator.
  if (!describe_driver().simulated) check(cudaSetDevice(device.value()));
}

owned_stream make_stream() {
  const auto owner = std::make_shared<stream>(device);
  return {owner, owner->get()};
}

}  // namespace millpond::bench
