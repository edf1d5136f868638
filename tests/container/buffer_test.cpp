#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cstdint>
#include <cstdlib>
#include <future>
#include <optional>
#include <set>
#include <span>

#include "container/fixture.hpp"

namespace millpond::test {
namespace {

using testing::Each;
using testing::ElementsAre;

// A literal 0 also converts to a stream, which would leave the value uninitialised.
template <class... Rest>
constexpr bool scalar_takes_zero_and = requires(Rest... rest) {
  scalar<double>{0, rest...};
};
static_assert(!scalar_takes_zero_and<> && !scalar_takes_zero_and<device_pool>);
static_assert(scalar_takes_zero_and<stream_ref> && scalar_takes_zero_and<stream_ref, device_pool>);

using buffer_contents = container_test;

TEST_F(buffer_contents, survive_reserve_resize_and_shrink) {
  buffer<int> values = holding(numbers(1000), first);
  values.reserve(5000);
  const int* const block = values.data();
  values.resize(5000);
  values.resize(10);
  EXPECT_EQ(values.data(), block);
  EXPECT_EQ(pool.usage().live_bytes, 5000 * sizeof(int));

  values.shrink_to_fit();
  EXPECT_EQ(values.capacity(), 10U);
  EXPECT_EQ(pool.usage().live_bytes, values.size_bytes());
  EXPECT_EQ(values.to_host(), numbers(10));

  values.clear();
  values.shrink_to_fit();
  EXPECT_EQ(values.data(), nullptr);
}

TEST_F(buffer_contents, are_reached_by_element_by_range_and_as_a_span) {
  buffer<int> values{4, first, pool};
  values.fill_bytes(0xFF);
  values.set_element(0, 0x01020304);
  values.copy_from(numbers(2, 7).data(), 2, 2);
  std::array<int, 2> middle{};
  values.copy_to(middle.data(), 2, 1);
  values.synchronize();

  EXPECT_THAT(middle, ElementsAre(-1, 7));
  EXPECT_EQ(values.element(0), 0x01020304);
  const std::span<const int> view = values;
  EXPECT_EQ(view.data(), values.data());
  EXPECT_EQ(view.size(), 4U);

  buffer<bool> flags{2, first, pool};
  flags.fill_bytes(0);
  flags.set_element(1, true);
  EXPECT_EQ(flags.to_host(), (std::vector{false, true}));
}

TEST_F(buffer_contents, beyond_the_size_are_refused) {
  buffer<int> values = holding(numbers(4), first);
  values.reserve(100);
  std::array<int, 8> host{};
  EXPECT_THROW((void)values.element(4), std::out_of_range);
  EXPECT_THROW(values.set_element(4, 0), std::out_of_range);
  EXPECT_THROW(values.copy_from(host.data(), 2, SIZE_MAX), std::out_of_range);
  EXPECT_THROW(values.copy_to(host.data(), SIZE_MAX, 2), std::out_of_range);
  EXPECT_THROW(values.copy_from(holding(numbers(4), first), 1), std::out_of_range);
  EXPECT_EQ(values.to_host(), numbers(4));
}

TEST_F(buffer_contents, are_aligned_as_their_type_asks) {
  struct alignas(4096) page {
    char byte;
  };
  const buffer<char> odd{1, first, pool};
  const buffer<page> pages{3, first, pool};
  EXPECT_EQ(as_address(pages.data()) % 4096, 0U);
}

TEST_F(buffer_contents, are_unchanged_by_a_huge_size_and_by_a_lack_of_memory) {
  const device_pool small = make_pool(pool_backend::automatic, 64 * mib);
  buffer<double> values{1, first, small};
  values.set_element(0, 2.5);
  const double* const block = values.data();

  for (const std::size_t huge : {SIZE_MAX / 8 + 2, SIZE_MAX, buffer<double>::max_size() + 1}) {
    EXPECT_THROW((buffer<double>{huge, first, small}), std::length_error);
    EXPECT_THROW(values.resize(huge), std::length_error);
    EXPECT_THROW(values.reserve(huge), std::length_error);
  }
  EXPECT_THROW(values.resize(buffer<double>::max_size()), out_of_memory);
  EXPECT_THROW(values.resize(gib), out_of_memory);
  sim::inject_fault("cuMemcpyAsync", CUDA_ERROR_UNKNOWN);
  EXPECT_THROW(values.resize(2), cuda_error);

  EXPECT_EQ(values.data(), block);
  EXPECT_EQ(values.capacity(), 1U);
  EXPECT_EQ(values.element(0), 2.5);
  EXPECT_EQ(small.usage().live_bytes, sizeof(double));
}

TEST_F(buffer_contents, in_pinned_memory_are_there_for_the_cpu_after_a_resize) {
  pinned_buffer<int> staging{3, first};
  std::iota(staging.begin(), staging.end(), 5);
  staging.resize(100000);
  sim::host_touch(staging.data(), staging.size_bytes());
  EXPECT_EQ(staging[2], 7);

  staging.resize(3);
  const buffer<int> on_device{staging, far_stream, far_pool};
  staging.fill_bytes(0);
  EXPECT_THAT(on_device.to_host(), ElementsAre(5, 6, 7));
}

TEST_F(buffer_contents, of_a_scalar_are_set_copied_and_read) {
  scalar<std::int64_t> total{-2, first, pool};
  const scalar<std::int64_t> copy{total, second, pool};
  total.set_value(1234567890123);
  EXPECT_EQ(copy.value(), -2);
  total.set_stream(second);
  EXPECT_EQ(total.value(), 1234567890123);
  EXPECT_EQ(scalar<int>(0, far_stream).device(), far);
}

using buffer_order = container_test;

TEST_F(buffer_order, new_stream_follows_the_old_which_may_then_die) {
  std::optional<stream> old{home};
  buffer<int> values = holding(numbers(100), *old);
  const sim::gate held{old->get()};
  values.set_stream(second);
  old.reset();
  values.fill_bytes(0);
  EXPECT_EQ(values.stream(), stream_ref{second});
}

TEST_F(buffer_order, failed_rebinding_keeps_the_old_stream) {
  buffer<int> values = holding(numbers(100), first);
  EXPECT_THROW(values.set_stream(far_stream), std::invalid_argument);
  sim::inject_fault("cuEventRecord", CUDA_ERROR_UNKNOWN);
  EXPECT_THROW(values.set_stream(second), cuda_error);
  EXPECT_EQ(values.stream(), stream_ref{first});
}

TEST_F(buffer_order, copy_on_another_stream_lies_between_the_sources_writes) {
  for (const bool join_fails : {false, true}) {
    buffer<int> source = holding(numbers(100), first);
    buffer<int> copy{100, second, pool};
    if (join_fails) sim::inject_fault("cuStreamWaitEvent", CUDA_ERROR_UNKNOWN, 2);
    copy.copy_from(source);
    source.fill_bytes(0);
    source.synchronize();
    EXPECT_EQ(copy.to_host(), numbers(100));
  }
}

TEST_F(buffer_order, stream_of_a_users_context_is_used_in_that_context) {
  const owned_stream foreign = make_stream(new_context());
  buffer<int> values = holding(numbers(100), first);
  values.set_stream(foreign);
  values.resize(200);
  values.set_stream(first);
  EXPECT_EQ(values.element(99), 99);
}

using buffer_capture = container_test;

TEST_F(buffer_capture, every_queued_operation_is_replayed_with_new_input) {
  pinned_buffer<int> input{2, first};
  pinned_buffer<int> output{6, first};
  buffer<int> outside = holding({0}, second);

  capture recording{first.get()};
  {
    buffer<int> values{3, first, pool};
    values.fill_bytes(0xFF);
    values.copy_from(input.data(), 2);
    values.resize(6);
    values.set_element(3, 0x01020304);
    values.copy_from(outside, 4);
    const scalar<int> last{-77, first, pool};
    values.copy_from(last.data(), 1, 5);
    values.reserve(1000);
    values.shrink_to_fit();
    buffer<int>{values, first, pool}.copy_to(output.data(), 6);
  }
  const owned_executable graph = instantiate(recording.end());

  for (int round = 1; round <= 3; ++round) {
    std::iota(input.begin(), input.end(), 10 * round);
    std::fill(output.begin(), output.end(), 0);
    outside.set_element(0, round);
    outside.synchronize();
    check(cu().graph_launch(graph.get(), first.get()));
    first.synchronize();
    EXPECT_THAT(output, ElementsAre(10 * round, 10 * round + 1, -1, 0x01020304, round, -77));
  }
}

TEST_F(buffer_capture, what_would_wait_or_leave_the_capture_throws_and_keeps_it_valid) {
  buffer<int> values = holding(numbers(4), first);
  buffer<int> outside = holding(numbers(4), second);
  capture recording{first.get()};
  EXPECT_THROW((void)values.element(0), cuda_error);
  EXPECT_THROW((void)values.to_host(), cuda_error);
  EXPECT_THROW(values.synchronize(), cuda_error);
  EXPECT_THROW(values.set_stream(second), cuda_error);
  EXPECT_THROW(outside.copy_from(values), cuda_error);
  outside.set_stream(first);
  EXPECT_EQ(recording.abandon(), CUDA_SUCCESS);
}

TEST_F(buffer_capture, legacy_stream_is_refused_while_a_blocking_stream_captures) {
  buffer<int> values{4, stream_ref::legacy(), pool};
  const owned_stream blocking = make_blocking_stream();
  capture recording{blocking.get()};
  EXPECT_THROW(values.fill_bytes(0), cuda_error);
  EXPECT_EQ(recording.abandon(), CUDA_SUCCESS);
}

using buffer_device = container_test;

TEST_F(buffer_device, is_the_resources_or_else_the_streams) {
  EXPECT_EQ(buffer<int>(1, far_stream).device(), far);
  EXPECT_EQ(sim::resolve(buffer<int>(1, far_stream).data(), 1).at(0).device, far.value());
  EXPECT_EQ(buffer<int>(1, stream_ref{}, far_pool).device(), far);
  EXPECT_THROW(buffer<int>(1, first, far_pool), std::invalid_argument);
  EXPECT_THROW(buffer<int>(1, first, any_resource<>{}), std::invalid_argument);
  const device_guard guard{far};
  EXPECT_EQ(buffer<int>{}.device(), far);
}

TEST_F(buffer_device, is_current_in_a_users_resource_also_while_unwinding) {
  const noting_resource resource{pool};
  const any_resource<> far_default = get_default_resource(far);
  const context_scope caller{primary_context(0)};
  try {
    const scoped_default_resource installed{resource};
    buffer<int> values{100, stream_ref{}};
    const scalar<int> total{0, first};
    check(cu().ctx_set_current(primary_context(1)));
    values.resize(200);
    values.resize(std::size_t{1} << 36);
    ADD_FAILURE() << "The device has no 256 GiB";
  } catch (const out_of_memory&) {
    EXPECT_EQ(current_context(), primary_context(1));
  }
  EXPECT_EQ(resource.contexts().size(), 7U);
  EXPECT_THAT(resource.contexts(), Each(primary_context(0)));
  EXPECT_TRUE(get_default_resource(far) == far_default);
}

TEST_F(buffer_device, keeps_its_meaning_of_the_default_streams) {
  for (const stream_ref handle : {stream_ref::legacy(), stream_ref::per_thread()}) {
    buffer<int> values{100, handle, far_pool};
    const device_guard elsewhere{home};
    sim::touch({handle.get(), far.value()}, values.data(), values.size_bytes());
    values.set_element(7, 42);
    values.resize(200);
    EXPECT_EQ(values.element(7), 42);
  }
}

TEST_F(buffer_device, goes_along_in_a_move_and_a_swap) {
  buffer<int> here = holding({1}, first);
  buffer<int> there = holding({2, 3}, far_stream);
  swap(here, there);
  EXPECT_EQ(here.device(), far);
  EXPECT_TRUE(here.resource() == any_resource<>{far_pool});

  there = std::move(here);
  EXPECT_EQ(pool.usage().live_blocks, 0U);
  EXPECT_EQ(there.stream(), stream_ref{far_stream});
  EXPECT_THAT(there.to_host(), ElementsAre(2, 3));
  here.resize(5);  // NOLINT(bugprone-use-after-move)
  EXPECT_EQ(far_pool.usage().live_blocks, 2U);
}

TEST_F(buffer_device, may_differ_from_that_of_its_source_without_peer_access) {
  const std::vector<int> values = numbers(5 * mib);
  const buffer<int> copy{holding(values, first), far_stream, far_pool};
  EXPECT_TRUE(copy.to_host() == values);
}

TEST_F(buffer_device, may_differ_from_that_of_its_source_when_it_is_pinned) {
  const pinned_buffer<int> copy{holding(numbers(100), far_stream), first};
  EXPECT_EQ(copy.to_host(), numbers(100));
}

using buffer_lifetime = container_test;

TEST_F(buffer_lifetime, keeps_its_resource_alive) {
  buffer<int> values{first, device_pool{home}};
  values.resize(10);
  values.set_element(9, 9);
  EXPECT_EQ(values.resource().target<device_pool>()->usage().live_blocks, 1U);
  EXPECT_EQ(values.element(9), 9);
}

TEST_F(buffer_lifetime, free_that_cannot_reach_its_device_is_reported) {
  std::optional<buffer<int>> values{std::in_place, 1, first, noting_resource{pool}};
  int* const block = values->data();
  sim::inject_fault("cuCtxPushCurrent", CUDA_ERROR_UNKNOWN);
  values.reset();
  EXPECT_EQ(std::exchange(reports, {}).size(), 1U);
  pool.deallocate(first, block, sizeof(int));
}

TEST(buffer_exit, global_ones_die_silently_before_and_after_the_librarys_exit_handler) {
  testing::GTEST_FLAG(death_test_style) = "threadsafe";
  const auto child = [] {
    // Exit handlers and destructors run in the reverse of this order.
    static std::optional<buffer<int>> late;
    set_up_devices();
    std::atexit([] { sim::set_hook([](std::string_view /*call*/) -> int { std::_Exit(1); }); });
    late.emplace(mib, stream_ref{}, noting_resource{device_pool{}});
    static const buffer<int> early{mib, stream_ref{}};
    static const pinned_buffer<int> staging{mib, stream_ref{}};
    std::exit(0);
  };
  EXPECT_EXIT(child(), testing::ExitedWithCode(0), "^$");
}

TEST_F(buffer_lifetime, forked_child_drops_them_without_the_driver_and_cannot_allocate) {
  std::optional<buffer<int>> values{std::in_place, 1, first, noting_resource{pool}};
  std::optional<pinned_buffer<int>> staging{std::in_place, 1, first};
  std::optional<stream_pool> streams{std::in_place, 2};
  values->set_element(0, 5);

  paused_call pause{"cuMemCreate"};
  auto growing = std::async(std::launch::async, [&] { buffer<char>{gib, second, pool}.clear(); });
  EXPECT_TRUE(eventually([&] { return pause.reached(); }));
  const pid_t child = fork();
  if (child == 0) {
    alarm(10);
    EXPECT_THROW(values->resize(2), cuda_error);
    EXPECT_THROW((void)values->element(0), cuda_error);
    values.reset();
    staging.reset();
    streams.reset();
    _exit(HasFailure() || sim::calls_after_fork() != 0 ? 1 : 0);
  }
  pause.resume();
  growing.get();
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
  EXPECT_EQ(values->element(0), 5);
}

using owned_streams = container_test;

TEST_F(owned_streams, move_assignment_destroys_the_old_one_and_empties_the_source) {
  const std::size_t before = sim::live_objects().streams;
  stream_handle moved = far_stream.get();
  first = std::move(far_stream);
  EXPECT_EQ(first.get(), moved);
  EXPECT_EQ(first.device(), far);
  EXPECT_EQ(far_stream.get(), nullptr);  // NOLINT(bugprone-use-after-move)
  EXPECT_EQ(sim::live_objects().streams, before - 1);
}

using stream_pools = container_test;

TEST_F(stream_pools, lend_their_streams_in_turn_and_by_key) {
  const std::size_t before = sim::live_objects().streams;
  {
    const stream_pool streams{3, far};
    std::set<stream_handle> seen;
    for (int turn = 0; turn < 3; ++turn) seen.insert(streams.get_stream().get());
    EXPECT_EQ(seen.size(), 3U);
    EXPECT_EQ(streams.get_stream(1), streams.get_stream(4));
    EXPECT_EQ(device_of(streams.get_stream()), far);

    buffer<int> values{1, streams.get_stream(2), far_pool};
    values.fill_bytes(0);
    streams.synchronize();
    sim::touch(far_stream.get(), values.data(), sizeof(int));
    far_stream.synchronize();
  }
  EXPECT_THROW(stream_pool{0}, std::invalid_argument);
  sim::inject_fault("cuStreamCreate", CUDA_ERROR_UNKNOWN, 3);
  EXPECT_THROW(stream_pool{4}, cuda_error);
  EXPECT_EQ(sim::live_objects().streams, before);
}

}  // namespace
}  // namespace millpond::test
