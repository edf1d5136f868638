#include <sys/wait.h>
#include <thrust/iterator/counting_iterator.h>
#include <thrust/reduce.h>
#include <unistd.h>

#include <cstdlib>
#include <future>
#include <numeric>
#include <optional>
#include <vector>

#include <millpond/thrust.hpp>

#include "gpu/harness.hpp"
#include "gpu/kernels.hpp"
#include "support/driver.hpp"

namespace millpond::gpu {

// Each context has a copy of its own, so the count also tells where a kernel ran.
__device__ int live_on_device = 0;

struct counted {
  __host__ __device__ explicit counted(int initial = -1) : value{initial} { count(1); }
  __host__ __device__ counted(const counted& other) : value{other.value} { count(1); }
  counted& operator=(const counted&) = default;
  __host__ __device__ ~counted() { count(-1); }

  /// Leaves out a kernel's arguments and temporaries.
  __host__ __device__ void count([[maybe_unused]] int change) const {
#ifdef __CUDA_ARCH__
    if (__isGlobal(this)) atomicAdd(&live_on_device, change);
#endif
  }

  int value;
};

namespace {

using ints = std::vector<int>;
using namespace std::chrono_literals;

int live_in_primary_context() {
  const device_guard guard{device_id{0}};
  require(cudaDeviceSynchronize());
  int live = 0;
  require(cudaMemcpyFromSymbol(&live, live_on_device, sizeof live));
  return live;
}

ints contents(const device_vector<int>& vector) {
  const thrust::host_vector<int> values = vector.to_host();
  return {values.data(), values.data() + values.size()};
}

ints contents(const device_vector<counted>& vector) {
  ints values;
  for (const counted& element : vector.to_host()) values.push_back(element.value);
  return values;
}

using gpu_vector = gpu_test;

void change_in_every_way(stream_ref queue, const device_pool& pool) {
  const auto expect = [](const device_vector<counted>& vector, const ints& values) {
    EXPECT_EQ(contents(vector), values);
    EXPECT_EQ(live_in_primary_context(), static_cast<int>(values.size()));
  };
  device_vector<counted> vector(2, {queue, pool});
  expect(vector, {-1, -1});
  vector.assign(3, counted{4});
  expect(vector, {4, 4, 4});
  vector = {counted{1}, counted{2}, counted{3}};
  vector.reserve(10);
  vector.insert(vector.begin() + 1, 2, counted{9});
  expect(vector, {1, 9, 9, 2, 3});
  vector.erase(vector.begin(), vector.begin() + 2);
  vector.push_back(counted{5});
  vector.resize(5);
  expect(vector, {9, 2, 3, 5, -1});
  vector.pop_back();
  vector.shrink_to_fit();
  {
    device_vector<counted> copy = vector;
    copy.insert(copy.begin() + 1, vector.begin(), vector.begin() + 2);
    vector = std::move(copy);
  }
  expect(vector, {9, 9, 2, 2, 3, 5});
}

TEST_F(gpu_vector, kernels_run_in_its_own_context_under_a_second_one) {
  const device_pool pool;
  const stream own;
  CUcontext second = test::new_context();
  const test::context_scope scope{second};
  for (const stream_ref queue : {stream_ref{own}, stream_ref::legacy(), stream_ref::per_thread()}) {
    change_in_every_way(queue, pool);
    EXPECT_EQ(test::current_context(), second);
    EXPECT_EQ(live_in_primary_context(), 0);
    EXPECT_EQ(pool.usage().live_blocks, 0U);
  }
}

TEST_F(gpu_vector, unwinding_under_a_second_context_destroys_it_in_its_own) {
  const device_pool pool;
  CUcontext second = test::new_context();
  const test::context_scope restored{test::primary_context()};
  const auto fail = [&] {
    const scoped_default_resource installed{pool};
    const device_vector<counted> vector(1000);
    const buffer<int> values{1000, stream_ref{}};
    EXPECT_EQ(live_in_primary_context(), 1000);
    test::check(test::cu().ctx_set_current(second));
    throw std::logic_error{"any failure"};
  };
  EXPECT_THROW(fail(), std::logic_error);
  EXPECT_EQ(test::current_context(), second);
  EXPECT_EQ(live_in_primary_context(), 0);
  EXPECT_EQ(pool.usage().live_blocks, 0U);
}

TEST_F(gpu_vector, dies_on_a_thread_with_no_context) {
  std::optional<device_vector<counted>> vector{std::in_place, 1000};
  std::async(std::launch::async, [&] {
    vector.reset();
    EXPECT_EQ(test::current_context(), nullptr);
  }).get();
  EXPECT_EQ(live_in_primary_context(), 0);
}

TEST_F(gpu_vector, changes_copies_and_elements_follow_the_work_on_its_stream) {
  const stream own;
  const stream other;
  device_vector<int> vector(4, 7, own);
  const auto late_fill = [&](int byte) {
    delay(own, 30ms);
    require(cudaMemsetAsync(vector.data().get(), byte, vector.size() * sizeof(int), own.get()));
  };
  late_fill(0);
  vector.insert(vector.begin() + 1, 2, 258);
  EXPECT_EQ(contents(vector), (ints{0, 258, 258, 0, 0, 0}));
  late_fill(0xFF);
  EXPECT_EQ(contents(device_vector<int>(vector, other)), ints(6, -1));
  late_fill(1);
  EXPECT_EQ(static_cast<int>(vector.back()), 0x01010101);
}

TEST_F(gpu_vector, works_with_thrusts_algorithms_and_vectors) {
  const stream own;
  device_vector<int> vector(thrust::counting_iterator<int>{1}, thrust::counting_iterator<int>{5},
                            own);
  vector[0] = 11;
  EXPECT_EQ(thrust::reduce(exec_policy(own), vector.begin(), vector.end()), 20);
  const thrust::device_vector<int> theirs = vector;
  vector.clear();
  vector = theirs;
  const device_vector<double> widened = vector;
  EXPECT_EQ(widened.stream(), stream_ref{own});
  EXPECT_EQ(widened.to_host()[0], 11.0);

  thrust::device_vector<int, device_vector<int>::allocator_type>& base = vector;
  base.reserve(100);
  const thrust::host_vector<int> on_host = vector;
  EXPECT_EQ(ints(on_host.begin(), on_host.end()), (ints{11, 2, 3, 4}));
  EXPECT_EQ(vector.stream(), stream_ref{own});
#if THRUST_VERSION >= 300100
  vector.resize(6, thrust::no_init);
  EXPECT_EQ(device_vector<int>(3, thrust::default_init, own).size(), 3U);
#endif
}

TEST_F(gpu_vector, failed_request_leaves_its_contents_and_cudas_error_state) {
  device_vector<int> vector{1, 2, 3};
  EXPECT_THROW(vector.resize(std::size_t{1} << 48), out_of_memory);
  EXPECT_THROW(vector.insert(vector.begin(), SIZE_MAX, 7), std::length_error);
  EXPECT_EQ(cudaPeekAtLastError(), cudaSuccess);
  EXPECT_EQ(contents(vector), (ints{1, 2, 3}));
  EXPECT_TRUE(thrust_sorts(1000));
}

TEST_F(gpu_vector, allocator_gives_thrust_its_temporaries) {
  const stream own;
  const statistics_adaptor<> counting{device_pool{}};
  thrust_allocator<> allocator{own, counting};
  const device_vector<int> vector(100000, 2, own);
  EXPECT_EQ(
      thrust::reduce(thrust::cuda::par(allocator).on(own.get()), vector.begin(), vector.end()),
      200000);
  EXPECT_GT(counting.get_bytes_counter().total, 0);
  EXPECT_EQ(counting.get_bytes_counter().value, 0);
}

using gpu_buffer = gpu_test;

TEST_F(gpu_buffer, is_ordered_across_streams_under_a_second_context) {
  CUcontext second = test::new_context();
  const stream_pool streams{2};
  buffer<std::byte> source{8 * mib, streams.get_stream(0)};
  block pattern{source.data(), source.size()};
  delay(source.stream(), 50ms);
  write(source.stream(), pattern);

  std::optional<buffer<std::byte>> copy;
  {
    const test::context_scope scope{second};
    copy.emplace(source, streams.get_stream(1));
    source.fill_bytes(0);
    copy->resize(16 * mib);
    copy->set_stream(source.stream());
    EXPECT_EQ(scalar<double>(2.5, stream_ref::legacy()).value(), 2.5);
  }
  pattern.pointer = copy->data();
  check(copy->stream(), pattern);
  EXPECT_FALSE(take_mismatch());
}

TEST_F(gpu_buffer, captured_operations_are_replayed_with_new_input) {
  const stream own;
  pinned_buffer<int> input{2, own};
  pinned_buffer<int> output{7, own};
  buffer<int> outside{1, stream_ref::legacy()};
  const device_vector<int> seed(1, 258, own);

  test::capture recording{own.get()};
  {
    buffer<int> values{3, own};
    values.fill_bytes(0xFF);
    values.copy_from(input.data(), 2);
    values.resize(7);
    values.set_element(3, 0x01020304);
    values.copy_from(outside, 4);
    device_vector<int> vector = seed;
    vector.resize(2, 513);
    values.copy_from(vector.data().get(), 2, 5);
    EXPECT_THROW((void)values.element(0), cuda_error);
    buffer<int>{values, own}.copy_to(output.data(), 7);
  }
  const test::owned_executable graph = test::instantiate(recording.end());

  for (int round = 1; round <= 3; ++round) {
    std::iota(input.begin(), input.end(), 10 * round);
    output.fill_bytes(0);
    outside.set_element(0, round);
    outside.synchronize();
    require(cudaGraphLaunch(graph.get(), own.get()));
    EXPECT_EQ(output.to_host(),
              (ints{10 * round, 10 * round + 1, -1, 0x01020304, round, 258, 513}));
  }
}

using gpu_container_process = gpu_test;

TEST_F(gpu_container_process, forked_child_drops_them_and_the_parent_keeps_its_data) {
  std::optional<device_vector<counted>> vector{std::in_place, 3};
  std::optional<pinned_buffer<int>> staging{std::in_place, 1, stream_ref{}};
  (*staging)[0] = 5;
  const pid_t child = fork();
  if (child == 0) {
    alarm(10);
    EXPECT_THROW(vector->resize(4), cuda_error);
    vector.reset();
    staging.reset();
    _exit(HasFailure() || !take_reports().empty() ? 1 : 0);
  }
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
  EXPECT_EQ(live_in_primary_context(), 3);
  EXPECT_EQ(staging->element(0), 5);
}

[[noreturn]] void exit_with_globals() {
  set_error_handler({});
  static std::optional<device_vector<counted>> before_the_library;
  static device_vector<counted> before_its_first_kernel;
  static const device_vector<counted> filled(1000);
  static const buffer<int> values{1000, stream_ref{}};
  before_the_library.emplace(1000);
  before_its_first_kernel.resize(1000);
  exit_with_verdict();
}

TEST_F(gpu_container_process, global_ones_die_silently_after_main) {
  EXPECT_EXIT(exit_with_globals(), testing::ExitedWithCode(0), "^$");
}

}  // namespace
}  // namespace millpond::gpu
