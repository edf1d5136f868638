#include "gpu/harness.hpp"

namespace millpond::gpu {
namespace {

constexpr std::size_t piece = 64 * mib;
constexpr std::size_t striped_limit = 17 * piece;
// More than any hole and all that the limit leaves, less than the holes together.
constexpr std::size_t wanted = 6 * piece;

/// A nearly full pool in which every other block is about to be freed.
struct striped_pool {
  striped_pool(pool_backend backend, stream_ref stream) : pool{make_pool(backend, striped_limit)} {
    for (int pair = 0; pair < 8; ++pair) {
      doomed.push_back(allocate_written(pool, stream, piece));
      kept.push_back(allocate_written(pool, stream, piece));
    }
    require(cudaStreamSynchronize(stream.get()));
  }

  void rewrite_and_free_doomed(stream_ref stream) {
    for (block& target : doomed) write(stream, target);
    check_and_free(pool, stream, doomed);
  }

  device_pool pool;
  std::vector<block> doomed;
  std::vector<block> kept;
};

using gpu_page_move = gpu_test;

TEST_F(gpu_page_move, another_stream_gets_the_holes_after_the_work_on_their_old_addresses) {
  const owned_stream first = make_stream();
  const owned_stream rival = make_stream();
  striped_pool striped{pool_backend::virtual_memory, first};
  gate held{first};
  striped.rewrite_and_free_doomed(first);

  const block moved = allocate_written(striped.pool, rival, wanted);
  EXPECT_TRUE(held.is_closed()) << "The move waited on the host";
  EXPECT_GT(striped.pool.usage().pages_moved, 0U);
  EXPECT_LE(striped.pool.usage().peak_held_bytes, striped_limit);

  held.open_after(rival);
  check_and_free(striped.pool, rival, moved);
  check_and_free(striped.pool, first, striped.kept);
  EXPECT_FALSE(take_mismatch());
}

TEST_F(gpu_page_move, old_stream_writes_through_both_addresses_in_order) {
  const owned_stream only = make_stream();
  striped_pool striped{pool_backend::virtual_memory, only};
  make_old(striped.pool, only, 4 * kib);
  gate held{only};
  striped.rewrite_and_free_doomed(only);

  const block moved = allocate_written(striped.pool, only, wanted);
  EXPECT_GT(striped.pool.usage().pages_moved, 0U);

  held.open_after(only);
  check_and_free(striped.pool, only, moved);
  check_and_free(striped.pool, only, striped.kept);
  EXPECT_FALSE(take_mismatch());
}

TEST_F(gpu_page_move, trim_unmaps_no_address_that_queued_work_uses) {
  const owned_stream first = make_stream();
  const owned_stream rival = make_stream();
  striped_pool striped{pool_backend::virtual_memory, first};
  const gate held{first};
  striped.rewrite_and_free_doomed(first);
  const block moved = allocate_written(striped.pool, rival, wanted);

  striped.pool.trim();

  EXPECT_GT(striped.pool.usage().pages_moved, 0U);
  check_and_free(striped.pool, rival, moved);
  check_and_free(striped.pool, first, striped.kept);
  EXPECT_FALSE(take_mismatch());
}

TEST_F(gpu_page_move, small_survivors_keep_their_bytes_while_pages_move_again_and_again) {
  constexpr std::size_t tight = 512 * mib;
  device_pool pool = make_pool(pool_backend::virtual_memory, tight);
  const owned_stream even = make_stream();
  const owned_stream odd = make_stream();
  std::vector<block> survivors;

  for (std::size_t round = 0; round < 12; ++round) {
    const stream_ref stream = round % 2 == 0 ? even : odd;
    delay(stream, std::chrono::milliseconds{5});
    const std::size_t bytes = (40 + 28 * round) * mib + 256;
    std::vector<block> passing;
    for (std::size_t total = bytes; total <= 360 * mib; total += bytes) {
      passing.push_back(allocate_written(pool, stream, bytes));
      survivors.push_back(allocate_written(pool, stream, mib));
    }
    check_and_free(pool, stream, passing);
  }

  require(cudaDeviceSynchronize());
  check_and_free(pool, even, survivors);
  EXPECT_FALSE(take_mismatch());
  EXPECT_LE(pool.usage().peak_held_bytes, tight);
}

TEST_F(gpu_page_move, chunks_are_given_back_for_a_larger_one_only_after_their_work) {
  const owned_stream first = make_stream();
  const owned_stream rival = make_stream();
  striped_pool striped{pool_backend::chunks, first};
  gate held{first};
  striped.rewrite_and_free_doomed(first);
  check_and_free(striped.pool, first, striped.kept);

  const block whole = allocate_written(striped.pool, rival, 16 * piece);

  held.open_after(rival);
  check_and_free(striped.pool, rival, whole);
  EXPECT_FALSE(take_mismatch());
  EXPECT_EQ(striped.pool.usage().pages_moved, 0U);
}

}  // namespace
}  // namespace millpond::gpu
