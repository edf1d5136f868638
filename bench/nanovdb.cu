// Prints what NanoVDB takes to build and drop a grid, with its own memory and with millpond's.
// Exits with 1 if the grids differ.

#include <cstdint>
#include <cstdio>
#include <exception>
#include <random>
#include <stdexcept>
#include <vector>

#include <millpond/millpond.hpp>
#include <millpond/nanovdb.hpp>
#include <nanovdb/tools/cuda/PointsToGrid.cuh>

#include "harness/timing.hpp"

namespace millpond::bench {
namespace {

void require(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error{cudaGetErrorString(status)};
}

void set_release_threshold(std::uint64_t bytes) {
  cudaMemPool_t pool = nullptr;
  require(cudaDeviceGetDefaultMemPool(&pool, 0));
  require(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &bytes));
}

constexpr int turns = 9;

struct outcome {
  std::vector<double> microseconds;
  std::vector<char> tree = std::vector<char>(sizeof(nanovdb::TreeData));
};

template <class Buffer, class Resource>
void take_turn(outcome& result, buffer<nanovdb::Coord>& voxels, const stream& queue) {
  const auto build = [&] {
    return nanovdb::tools::cuda::voxelsToGrid<nanovdb::ValueOnIndex, nanovdb::Coord*, Buffer,
                                              Resource>(voxels.data(), voxels.size(), 1.0, {},
                                                        queue.get());
  };
  std::vector<double> times(voxels.size() > 1'000'000 ? 11 : 101);
  for (double& each : times) {
    const clock::time_point start = clock::now();
    build();
    require(cudaStreamSynchronize(queue.get()));
    each = nanoseconds_since(start) / 1000;
  }
  result.microseconds.push_back(median(times));
  // It has the counts and offsets of all nodes. The nodes have padding that nothing writes.
  const auto grid = build();
  require(cudaStreamSynchronize(queue.get()));
  require(cudaMemcpy(result.tree.data(),
                     static_cast<const char*>(grid.deviceData()) + sizeof(nanovdb::GridData),
                     result.tree.size(), cudaMemcpyDefault));
}

bool print_row(std::size_t count, unsigned side, const stream& queue) {
  std::mt19937 dice{side};
  const auto next = [&] { return static_cast<int>(dice() % side); };
  std::vector<nanovdb::Coord> places(count);
  for (nanovdb::Coord& each : places) each = {next(), next(), next()};
  buffer<nanovdb::Coord> voxels{places.data(), count, queue};

  using nanovdb::cuda::DeviceBuffer;
  using nanovdb::cuda::DeviceResource;
  outcome plain;
  outcome ours;
  outcome tuned;
  for (int turn = 0; turn < turns; ++turn) {
    set_release_threshold(0);
    take_turn<DeviceBuffer, DeviceResource>(plain, voxels, queue);
    take_turn<nanovdb_buffer, nanovdb_resource>(ours, voxels, queue);
    set_release_threshold(UINT64_MAX);
    take_turn<DeviceBuffer, DeviceResource>(tuned, voxels, queue);
  }
  std::printf("| %zu | %.0f | %.0f | %.0f | %s |\n", count, median(ours.microseconds),
              median(plain.microseconds), median(tuned.microseconds),
              ours.tree == plain.tree ? "yes" : "NO");
  return ours.tree == plain.tree;
}

}  // namespace
}  // namespace millpond::bench

int main() try {
  using millpond::bench::print_row;
  const millpond::stream queue;
  std::puts("| Voxels | millpond, µs | NanoVDB | With the largest release threshold | Same tree |");
  std::puts("| --- | --- | --- | --- | --- |");
  const bool same = print_row(1000, 20, queue) && print_row(100'000, 93, queue) &&
                    print_row(10'000'000, 431, queue);
  return same ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
