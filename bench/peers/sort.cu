// One program has all three ways to sort, so that they run the same kernels: those of RMM's Thrust.

#include <thrust/sort.h>

#include <stdexcept>

#include <rmm/exec_policy.hpp>
#include <rmm/mr/cuda_memory_resource.hpp>
#include <rmm/mr/per_device_resource.hpp>
#include <rmm/mr/pool_memory_resource.hpp>

#include <millpond/errors.hpp>
#include <millpond/thrust.hpp>

#include "harness/comparison.hpp"

namespace millpond::bench {
namespace {

constexpr std::size_t rmm_preallocation = std::size_t{256} << 20;

void with_millpond(stream_handle stream, std::size_t* keys, std::size_t count) {
  thrust::sort(exec_policy(stream), keys, keys + count);
}

void with_rmm(stream_handle stream, std::size_t* keys, std::size_t count) {
  thrust::sort(rmm::exec_policy(stream), keys, keys + count);
}

void with_thrust(stream_handle stream, std::size_t* keys, std::size_t count) {
  thrust::sort(thrust::cuda::par.on(stream), keys, keys + count);
}

void run_pools(const nlohmann::json& job, const figure_sink& report) {
  rmm::mr::set_current_device_resource(
      rmm::mr::pool_memory_resource{rmm::mr::cuda_memory_resource{}, rmm_preallocation});
  sort_jobs({{"millpond", with_millpond}, {"rmm-pool", with_rmm}})(job, report);
}

}  // namespace
}  // namespace millpond::bench

int main(int argc, char** argv) {
  using namespace millpond::bench;
  millpond::set_error_handler(
      [](const millpond::error_report& report) { abandon(std::runtime_error{report.message}); });
  // Plain Thrust runs apart: its cudaFree would disturb the turn after it.
  return run_jobs(
      argc, argv,
      {{"pools", job_runner{run_pools}}, {"plain", sort_jobs({{"thrust", with_thrust}})}});
}
