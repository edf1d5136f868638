#include <sys/wait.h>
#include <unistd.h>

#include <limits>
#include <stdexcept>

#include "adaptors/upstreams.hpp"

namespace millpond::test {
namespace {

using every_adaptor = pool_test;

bool give_up(const failed_request& /*request*/) { return false; }

std::vector<any_resource<>> adaptors_over(const any_resource<>& upstream) {
  return {statistics_adaptor{upstream},
          limit_adaptor{upstream, std::numeric_limits<std::size_t>::max()},
          tracking_adaptor{upstream}, out_of_memory_adaptor{upstream, give_up},
          prefetch_adaptor{upstream}};
}

TEST_F(every_adaptor, passes_on_the_pair_the_stream_the_size_and_the_alignment_as_given) {
  const owned_stream stream = make_stream();
  const fake_upstream upstream;
  const scoped_default_resource installed{upstream};
  std::vector<any_resource<>> all = adaptors_over(upstream);
  all.emplace_back(default_resource{});
  for (any_resource<>& adaptor : all) {
    for (const std::size_t bytes : std::vector<std::size_t>{1, 32, 255, 257, mib}) {
      for (std::size_t alignment = 1; alignment <= 2 * mib; alignment *= 2) {
        std::vector<upstream_call> calls;
        upstream.log_to(calls);
        void* const ordered = adaptor.allocate(stream, bytes, alignment);
        void* const synchronous = adaptor.allocate_sync(bytes, alignment);
        adaptor.deallocate(stream, ordered, bytes, alignment);
        adaptor.deallocate_sync(synchronous, bytes, alignment);
        const std::vector<upstream_call> expected{{stream, bytes, alignment},
                                                  {{}, bytes, alignment},
                                                  {stream, bytes, alignment, ordered},
                                                  {{}, bytes, alignment, synchronous}};
        ASSERT_TRUE(calls == expected) << bytes << " bytes aligned to " << alignment;
      }
    }
  }
}

TEST_F(every_adaptor, refuses_huge_sizes_and_bad_alignments_and_gives_null_for_nothing) {
  constexpr std::size_t most = std::numeric_limits<std::size_t>::max();
  for (any_resource<>& adaptor : adaptors_over(device_pool{})) {
    void* const kept = adaptor.allocate(some_stream, kib);
    for (const std::size_t bytes : {most, most - 3, most - 255, most / 2 + 1}) {
      EXPECT_THROW(take_and_free(adaptor, bytes), out_of_memory);
    }
    for (const std::size_t alignment : {0U, 3U}) {
      EXPECT_THROW(std::ignore = adaptor.allocate_sync(1, alignment), std::invalid_argument);
    }
    EXPECT_EQ(adaptor.allocate(some_stream, 0), nullptr);
    adaptor.deallocate(some_stream, nullptr, 0);
    adaptor.deallocate(some_stream, kept, kib);
  }
}

TEST_F(every_adaptor, refuses_an_empty_upstream) {
  const any_resource<> empty;
  EXPECT_THROW(statistics_adaptor{empty}, std::invalid_argument);
  EXPECT_THROW((limit_adaptor{empty, 1}), std::invalid_argument);
  EXPECT_THROW(tracking_adaptor{empty}, std::invalid_argument);
  EXPECT_THROW((out_of_memory_adaptor{empty, give_up}), std::invalid_argument);
  EXPECT_THROW(prefetch_adaptor{empty}, std::invalid_argument);
}

TEST_F(every_adaptor, has_the_device_and_the_access_of_its_upstream) {
  for (const any_resource<>& adaptor : adaptors_over(device_pool{device_id{1}})) {
    EXPECT_TRUE(adaptor.device() == device_id{1});
  }
  using pinned = any_resource<memory_access::host_and_device>;
  using stack = decltype(prefetch_adaptor{out_of_memory_adaptor{
      tracking_adaptor{limit_adaptor{statistics_adaptor{pinned{}}, 1}}, give_up}});
  static_assert(stack::HOST_ACCESSIBLE && stack::DEVICE_ACCESSIBLE);
  static_assert(!statistics_adaptor<>::HOST_ACCESSIBLE);
}

TEST_F(every_adaptor, equals_another_over_its_upstream_unless_it_keeps_accounts_of_blocks) {
  const fake_upstream upstream;
  const auto first = adaptors_over(upstream);
  const auto second = adaptors_over(upstream);
  const auto other = adaptors_over(fake_upstream{});
  const std::vector<bool> interchangeable{true, false, false, true, true};
  for (std::size_t at = 0; at < first.size(); ++at) {
    EXPECT_EQ(first[at] == second[at], interchangeable[at]) << at;
    EXPECT_TRUE(first[at] != other[at]) << at;
  }
  EXPECT_TRUE(statistics_adaptor{upstream}.get_upstream_resource() == upstream);
}

#ifndef __SANITIZE_THREAD__
TEST_F(every_adaptor, frees_in_a_child_forked_while_another_thread_uses_it) {
  const fake_upstream upstream;
  const scoped_default_resource installed{upstream};
  statistics_adaptor statistics{default_resource{}};
  tracking_adaptor stack{statistics};
  std::optional<statistics_scope> scope{std::in_place, statistics, "parent"};
  void* const kept = stack.allocate(some_stream, kib);
  const std::jthread rival{[&](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      const statistics_scope own{statistics, "rival", counted_threads::own};
      take_and_free(stack, kib);
    }
  }};
  for (int round = 0; round < 20; ++round) {
    const pid_t child = fork();
    ASSERT_NE(child, -1);
    if (child == 0) {
      alarm(patience.count());
      stack.deallocate(some_stream, kept, kib);
      const bool readable = statistics.get_bytes_counter().peak > 0 && stack.report().empty();
      scope.reset();
      _exit(readable && sim::calls_after_fork() == 0 ? 0 : 1);
    }
    int status = -1;
    ASSERT_EQ(waitpid(child, &status, 0), child);
    ASSERT_EQ(status, 0);
  }
  stack.deallocate(some_stream, kept, kib);
}
#endif

}  // namespace
}  // namespace millpond::test
