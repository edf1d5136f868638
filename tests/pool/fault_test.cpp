// Bad frees are reported and leave the pool intact, and the error handler may do as it likes.

#include <cstdlib>
#include <stdexcept>

#include "pool/fixture.hpp"

namespace millpond::test {
namespace {

static_assert(noexcept(std::declval<device_pool&>().deallocate(stream_ref{}, nullptr, 0)));
static_assert(noexcept(std::declval<device_pool&>().deallocate_sync(nullptr, 0)));

class bad_free : public setting_test {
 protected:
  void expect_refusal(device_pool& pool, stream_ref stream, block bad) {
    const pool_usage before = pool.usage();
    pool.deallocate(stream, bad.pointer, bad.bytes);
    EXPECT_EQ(pool.usage().live_bytes, before.live_bytes);
    EXPECT_EQ(pool.usage().live_blocks, before.live_blocks);
    EXPECT_THROW(pool.use_on(bad.pointer, stream), std::invalid_argument);
    const std::vector<error_report> reports = take_reports();
    ASSERT_EQ(reports.size(), 1U);
    EXPECT_EQ(reports[0].kind, error_kind::invalid_free);
    EXPECT_TRUE(reports[0].pointer == bad.pointer);
    EXPECT_NE(reports[0].message, "");
  }
};

TEST_P(bad_free, a_second_free_is_reported_and_the_block_is_given_out_once) {
  for (const std::size_t bytes : {std::size_t{256}, mib, 100 * mib}) {
    device_pool pool = make_pool(backend());
    const test_stream stream{pool, kind()};
    const block twice = take(pool, stream, bytes);
    give_back(pool, stream, twice);
    expect_refusal(pool, stream, twice);
    expect_refusal(pool, make_stream(), twice);
    const std::vector<block> next = take_many(pool, stream, 2, bytes);
    EXPECT_FALSE(overlap(next[0], next[1]));
    give_back(pool, stream, next);
    pool.trim();
    expect_refusal(pool, stream, twice);
  }
}

TEST_P(bad_free, foreign_and_interior_pointers_are_reported) {
  device_pool pool = make_pool(backend(), 64 * mib);
  device_pool other = make_pool(backend());
  const test_stream stream{pool, kind()};
  const block kept = take(pool, stream, 8 * mib);
  const CUdeviceptr start = as_address(kept.pointer);
  int on_host = 0;
  for (const CUdeviceptr address :
       {start + 1, start + 256, start + 2 * mib, start + 8 * mib, as_address(&on_host),
        as_address(other.allocate_sync(256)), CUdeviceptr{256}, ~CUdeviceptr{255}}) {
    expect_refusal(pool, stream, {as_pointer(address), 256});
  }
  EXPECT_LE(overwrite_all(pool, make_stream(), 256), 56 * mib);
  give_back(pool, stream, kept);
}

TEST_P(bad_free, a_block_that_a_graph_holds_cannot_be_freed_again) {
  device_pool pool = make_pool(backend());
  const test_stream stream{pool, kind()};
  const declaration announced = pool.announce_capture();
  capture active{stream.get()};
  const block twice = take(pool, stream, mib);
  give_back(pool, stream, twice);
  expect_refusal(pool, stream, twice);
  const owned_graph graph = active.end();
  expect_refusal(pool, stream, twice);
}

INSTANTIATE_TEST_SUITE_P(, bad_free, each_backend_and_stream_kind(),
                         testing::PrintToStringParamName{});

using handler = pool_test;

TEST_F(handler, may_call_the_pool_that_reports) {
  device_pool pool;
  const owned_stream stream = make_stream();
  std::vector<error_kind> kinds;
  const error_handler before = set_error_handler([&](const error_report& report) {
    kinds.push_back(report.kind);
    sim::clear_faults();
    cycle(pool, stream, 64 * mib);
    on_other_thread([&] { pool.trim(); });
    set_error_handler(set_error_handler({}));
  });
  pool.deallocate(stream, &kinds, 256);
  const block unfenced = take(pool, stream, mib);
  sim::inject_fault("cuEventRecord", CUDA_ERROR_UNKNOWN);
  give_back(pool, stream, unfenced);
  set_error_handler(before);
  EXPECT_TRUE((kinds == std::vector{error_kind::invalid_free, error_kind::driver_failure}));
}

TEST_F(handler, what_it_throws_is_dropped) {
  int calls = 0;
  const error_handler before = set_error_handler([&](const error_report&) {
    ++calls;
    throw std::runtime_error{"from the handler"};
  });
  device_pool{}.deallocate_sync(&calls, 256);
  set_error_handler(before);
  EXPECT_EQ(calls, 1);
}

TEST_F(handler, the_one_before_can_be_put_back) {
  set_error_handler(set_error_handler([](const error_report&) { std::abort(); }));
  report_error({error_kind::other_failure, nullptr, "of my own resource"});
  EXPECT_EQ(take_reports().at(0).message, "of my own resource");
}

TEST_F(handler, the_default_prints_one_line) {
  set_error_handler({});
  testing::internal::CaptureStderr();
  report_error({error_kind::other_failure, nullptr, "of my own resource"});
  const std::string printed = testing::internal::GetCapturedStderr();
  EXPECT_TRUE(mentions(printed, "of my own resource"));
  EXPECT_EQ(printed.find('\n'), printed.size() - 1);
}

}  // namespace
}  // namespace millpond::test
