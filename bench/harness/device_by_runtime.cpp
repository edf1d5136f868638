#include <cuda_runtime_api.h>

#include "harness/device.hpp"
#include "harness/machine.hpp"

namespace millpond::bench {

std::string device_name() {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, device.value()));
  return properties.name;
}

driver_info device_driver() {
  driver_info driver;
  check(cudaDriverGetVersion(&driver.version));
  return driver;
}

std::size_t device_free_bytes() {
  std::size_t free_bytes = 0;
  std::size_t total_bytes = 0;
  check(cudaMemGetInfo(&free_bytes, &total_bytes));
  return free_bytes;
}

void enter_device() { check(cudaSetDevice(device.value())); }

owned_stream make_stream() {
  cudaStream_t handle = nullptr;
  check(cudaStreamCreateWithFlags(&handle, cudaStreamNonBlocking));
  return {handle, cudaStreamDestroy};
}

}  // namespace millpond::bench
