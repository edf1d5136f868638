// What the checking mode finds.

#include <gmock/gmock.h>
#include <unistd.h>

#include <cmath>
#include <cstdint>

#include "check/fixture.hpp"

namespace millpond::test {
namespace {

using testing::HasSubstr;
using checking = check_test;

template <class Value>
Value value_at(CUstream stream, const char* source) {
  Value value{};
  check(cu().memcpy_async(as_address(&value), as_address(source), sizeof value, stream));
  return value;
}

TEST_F(checking, a_write_one_byte_past_a_block_of_any_size_is_reported_once) {
  device_pool pool = pool_with();
  for (const std::size_t bytes : {std::size_t{1}, 100UL, 101UL, 256UL, mib + 1, 100 * mib}) {
    char* const used = get(pool, first(), bytes);
    poke(first(), used, bytes + 1);
    pool.deallocate(first(), used, bytes);
    pool.trim();
    const std::string message = only_report(error_kind::overrun, used);
    const std::string size = std::to_string(bytes);
    EXPECT_THAT(message, HasSubstr("past the end: 1 byte changed from offset " + size + " "));
    EXPECT_THAT(message, HasSubstr("of the block of " + size + " bytes"));
  }
}

TEST_F(checking, a_write_before_a_block_is_reported_and_the_alignment_is_kept) {
  device_pool pool = pool_with();
  for (const std::size_t alignment : {std::size_t{1}, 256UL, 4 * kib, 4 * mib}) {
    auto* const used = static_cast<char*>(pool.allocate(first(), 100, alignment));
    EXPECT_EQ(as_address(used) % std::max<std::size_t>(alignment, 256), 0);
    poke(first(), used - 8, 4);
    pool.deallocate(first(), used, 100, alignment);
    pool.trim();
    EXPECT_THAT(only_report(error_kind::overrun, used),
                HasSubstr("write before the start: 4 bytes changed from offset -8 "));
  }
}

TEST_F(checking, a_copy_that_overruns_both_its_blocks_is_reported) {
  device_pool pool = pool_with();
  char* const source = get(pool, first(), 100);
  char* const target = get(pool, first(), 100);
  check(cu().memcpy_async(as_address(target), as_address(source), 104, first()));
  synchronize();
  pool.trim();
  only_report(error_kind::overrun, target);
}

TEST_F(checking, a_report_names_where_the_block_was_allocated_and_freed) {
  device_pool pool = pool_with();
  char* const used = get(pool, first(), 100);
  poke(first(), used + 100);
  pool.deallocate(first(), used, 100);
  static_cast<void>(pool.usage());
  EXPECT_THAT(only_report(error_kind::overrun, used),
              testing::ContainsRegex(", allocated at .*check_test.*, freed at .*check_test"));
}

TEST_F(checking, new_and_freed_memory_reads_as_nan_and_as_a_huge_index) {
  device_pool pool = pool_with();
  const auto expect_poison = [&](const char* source) {
    EXPECT_TRUE(std::isnan(value_at<float>(first(), source)));
    EXPECT_TRUE(std::isnan(value_at<double>(first(), source)));
    EXPECT_GT(value_at<std::int32_t>(first(), source), 2'000'000'000);
  };
  char* const used = get(pool, first(), 4 * kib);
  expect_poison(used + 4 * kib - 8);
  poke(first(), used, 4 * kib);
  pool.deallocate(first(), used, 4 * kib);
  expect_poison(used + 8);
  synchronize();
  expect_poison(static_cast<char*>(pool.allocate_sync(8)));
}

TEST_F(checking, a_write_after_free_is_reported_when_the_block_leaves_the_quarantine) {
  device_pool pool = pool_with("check:on,quarantine:4MiB");
  char* const used = get(pool, first(), mib);
  pool.deallocate(first(), used, mib);
  poke(first(), used + 777'777, 3);
  for (int round = 0; round < 8; ++round) {
    cycle(pool, first(), mib);
    EXPECT_LE(pool.usage().pending_bytes, 4 * mib);
  }
  EXPECT_THAT(only_report(error_kind::write_after_free, used),
              HasSubstr("write after free: 3 bytes changed from offset 777777 "));
}

TEST_F(checking, writes_far_apart_in_a_large_freed_block_give_one_report) {
  device_pool pool = pool_with();
  char* const used = get(pool, first(), 3 * mib);
  pool.deallocate(first(), used, 3 * mib);
  poke(first(), used + mib);
  poke(first(), used + 3 * mib - 1);
  synchronize();
  pool.trim();
  EXPECT_THAT(only_report(error_kind::write_after_free, used),
              HasSubstr("2 bytes changed from offset 1048576"));
}

TEST_F(checking, an_overrun_by_a_second_stream_that_ends_after_the_free_is_reported) {
  device_pool pool = pool_with();
  char* const used = get(pool, first(), 100);
  wait_for_stream(second(), first());
  sim::gate gate{second()};
  pool.use_on(used, second());
  poke(second(), used, 101);
  pool.deallocate(first(), used, 100);
  gate.open();
  pool.trim();
  only_report(error_kind::overrun, used);
}

TEST_F(checking, a_live_block_is_checked_at_trim_and_not_reported_again) {
  device_pool pool = pool_with();
  char* const used = get(pool, first(), 100);
  poke(first(), used + 100);
  synchronize();
  pool.trim();
  EXPECT_THAT(only_report(error_kind::overrun, used), HasSubstr("still live"));
  pool.trim();
  pool.deallocate(first(), used, 100);
}

TEST_F(checking, live_and_quarantined_blocks_are_checked_at_the_end_of_the_pool) {
  {
    device_pool pool = pool_with();
    poke(first(), get(pool, first(), 100) + 100);
    char* const freed = get(pool, first(), 100);
    pool.deallocate(first(), freed, 100);
    poke(first(), freed);
    synchronize();
  }
  EXPECT_THAT(reports().take_text(),
              testing::AllOf(HasSubstr("past the end"), HasSubstr("write after free")));
}

TEST_F(checking, the_default_pool_is_checked_at_exit) {
  testing::GTEST_FLAG(death_test_style) = "threadsafe";
  const auto program = [&] {
    set_error_handler({});
    setenv("MILLPOND_CONF", "check:on", 1);
    device_pool pool = default_pool(device_id{0});
    poke(first(), get(pool, first(), 100) + 100);
    synchronize();
    std::exit(0);
  };
  EXPECT_EXIT(program(), testing::ExitedWithCode(0), "^millpond: write past the end[^\n]*\n$");
}

TEST_F(checking, an_exit_in_the_middle_of_a_call_does_not_hang) {
  testing::GTEST_FLAG(death_test_style) = "threadsafe";
  const auto program = [&] {
    alarm(10);
    device_pool pool = pool_with();
    // As a handler of SIGINT would.
    sim::set_hook([](std::string_view call) {
      if (call == "cuMemsetD16Async") std::exit(3);
      return 0;
    });
    get(pool, first(), 100);
  };
  EXPECT_EXIT(program(), testing::ExitedWithCode(3), "^$");
}

TEST_F(checking, a_free_of_the_wrong_size_is_reported_and_frees_the_block) {
  device_pool pool = pool_with();
  char* const used = get(pool, first(), 100);
  pool.deallocate(first(), used, 96);
  EXPECT_THAT(only_report(error_kind::wrong_size, used),
              HasSubstr("a free of 96 bytes was given the block of 100 bytes"));
  EXPECT_EQ(pool.usage().live_blocks, 0);
}

TEST_F(checking, double_interior_and_foreign_frees_are_told_apart) {
  device_pool pool = pool_with();
  char* const used = get(pool, first(), 100);
  pool.deallocate(first(), used + 4, 100);
  EXPECT_THAT(only_report(error_kind::invalid_free, used + 4), HasSubstr("is at offset 4 of"));
  // This one is a live block of the core.
  pool.deallocate(first(), used - 256, 100);
  EXPECT_THAT(only_report(error_kind::invalid_free, used - 256), HasSubstr("never came from"));
  EXPECT_THROW(pool.use_on(used - 256, second()), std::invalid_argument);

  pool.deallocate(first(), used, 100);
  for (int round = 0; round < 2; ++round) {
    pool.deallocate(first(), used, 100);
    EXPECT_THAT(only_report(error_kind::invalid_free, used),
                testing::ContainsRegex("^double free at .* of the block of 100 .*, freed at "));
    pool.trim();
  }
}

TEST_F(checking, a_handler_may_use_the_pool) {
  device_pool pool = pool_with();
  std::size_t live = 0;
  const error_handler before = set_error_handler([&](const error_report& /*report*/) {
    cycle(pool, first(), 100);
    live = pool.usage().live_bytes;
  });
  poke(first(), get(pool, first(), 100) + 100);
  synchronize();
  pool.trim();
  set_error_handler(before);
  EXPECT_EQ(live, 100);
}

TEST_F(checking, switched_off_it_writes_nothing) {
  device_pool pool = pool_with("check:off");
  cycle(pool, first(), 100);
  EXPECT_EQ(sim::call_count("cuMemsetD16Async") + sim::call_count("cuMemcpyAsync"), 0);
  EXPECT_THROW(pool_with("check:maybe"), std::invalid_argument);
}

}  // namespace
}  // namespace millpond::test
