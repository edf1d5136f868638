#include <gmock/gmock.h>

#include "gpu/harness.hpp"
#include "pool/capped_upstream.hpp"

namespace millpond::gpu {
namespace {

using test::capped_upstream;

block take_written(caching_pool<>& pool, stream_ref stream, std::size_t bytes) {
  block taken{pool.allocate(stream, bytes), bytes};
  write(stream, taken);
  return taken;
}

void give_back_checked(caching_pool<>& pool, stream_ref stream, const block& used) {
  check(stream, used);
  pool.deallocate(stream, used.pointer, used.bytes);
}

using gpu_caching = gpu_test;

TEST_F(gpu_caching, idle_chunks_go_back_before_a_request_fails) {
  const owned_stream stream = make_stream();
  for (caching_pool<> pool :
       {caching_pool{capped_upstream{gib}}, caching_pool{limit_adaptor{cuda_resource{}, gib}}}) {
    give_back_checked(pool, stream, take_written(pool, stream, 512 * mib));
    give_back_checked(pool, stream, take_written(pool, stream, 768 * mib));
    EXPECT_EQ(pool.release(), 768 * mib);
  }
}

TEST_F(gpu_caching, a_refusal_is_retried_once_the_work_on_the_idle_chunk_has_ended) {
  const owned_stream first = make_stream();
  const owned_stream second = make_stream();
  const capped_upstream upstream{100 * mib};
  caching_pool pool{upstream};
  const block early = take_written(pool, first, 60 * mib);

  const gate held{first};
  bool freed_early = false;
  upstream->on_deallocate = [&] { freed_early |= held.is_closed(); };
  give_back_checked(pool, first, early);
  const block late = take_written(pool, second, 80 * mib);
  upstream->on_deallocate = [] {};

  EXPECT_FALSE(freed_early);
  EXPECT_THAT(upstream->calls, testing::MatchesRegex("ar+fa"));
  give_back_checked(pool, second, late);
  pool.release();
  EXPECT_EQ(upstream->held_bytes, 0U);
}

TEST_F(gpu_caching, another_stream_gets_a_block_only_after_its_work) {
  const owned_stream first = make_stream();
  const owned_stream second = make_stream();
  caching_pool pool{capped_upstream{64 * mib}};
  const block early = take_written(pool, first, 64 * mib);
  gate held{first};
  give_back_checked(pool, first, early);
  const block late = take_written(pool, second, 64 * mib);
  held.open_after(second);
  EXPECT_EQ(late.pointer, early.pointer);
  give_back_checked(pool, second, late);
  EXPECT_FALSE(take_mismatch());
}

TEST_F(gpu_caching, a_synchronous_upstream_does_not_ruin_a_capture) {
  const owned_stream stream = make_stream();
  const capped_upstream upstream{gib};
  caching_pool pool{upstream};
  cudaGraph_t graph = nullptr;
  require(cudaStreamBeginCapture(stream.get(), cudaStreamCaptureModeGlobal));
  give_back_checked(pool, stream, take_written(pool, stream, 8 * mib));
  ASSERT_EQ(cudaStreamEndCapture(stream.get(), &graph), cudaSuccess);
  EXPECT_EQ(upstream->calls, "a");
  require(cudaGraphDestroy(graph));
}

}  // namespace
}  // namespace millpond::gpu
