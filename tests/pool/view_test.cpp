// A view of moved pages is unmapped only after its last use, and idle ones don't pile up.

#include "pool/fixture.hpp"

namespace millpond::test {
namespace {

/// A pool that is full of blocks of one page, so that two holes make a block only in a view.
class tiled_pool {
 public:
  /// More than the pool keeps.
  static constexpr std::size_t many_views = 80;

  explicit tiled_pool(CUstream stream)
      : pool{make_pool(pool_backend::virtual_memory, tile_count * page_bytes)},
        stream_{stream},
        tiles_{take_many(pool, stream, tile_count, page_bytes)} {}

  /// Frees two pages that lie apart, and that no view has had.
  void open_holes() {
    give_back(pool, stream_, {tiles_.at(next_), tiles_.at(next_ + tile_count / 2)});
    ++next_;
  }

  block take_view() { return take(pool, stream_, 2 * page_bytes); }

  /// Makes a new view each time, lets `use` have its block, frees it, and fills the holes again.
  void make_many_views(const std::function<void(block)>& use = [](block) {}) {
    for (std::size_t i = 0; i < many_views; ++i) {
      open_holes();
      const block joined = take_view();
      use(joined);
      pool.deallocate(stream_, joined.pointer, joined.bytes);
      take_many(pool, stream_, 2, page_bytes);
    }
    EXPECT_GE(pool.usage().pages_moved, 2 * many_views);
  }

  device_pool pool;

 private:
  static constexpr std::size_t page_bytes = 2 * mib;
  static constexpr std::size_t tile_count = 2 * (many_views + 1);

  CUstream stream_;
  std::vector<block> tiles_;
  std::size_t next_ = 0;
};

using views = pool_test;

TEST_F(views, idle_ones_do_not_pile_up) {
  const owned_stream stream = make_stream();
  tiled_pool tiled{stream.get()};
  const std::size_t before = sim::live_objects().reservations;
  tiled.make_many_views();
  EXPECT_LE(sim::live_objects().reservations, before + 64);
}

TEST_F(views, stay_mapped_under_the_work_of_the_freeing_stream) {
  sim::set_lag(until_awaited);
  const owned_stream stream = make_stream();
  tiled_pool{stream.get()}.make_many_views();
  EXPECT_EQ(violation_text(), "");
}

TEST_F(views, stay_mapped_under_the_work_of_a_stream_named_in_use_on) {
  const owned_stream stream = make_stream();
  const owned_stream reader = make_stream();
  sim::set_stream_lag(reader.get(), until_awaited);
  tiled_pool tiled{stream.get()};
  tiled.make_many_views([&](block joined) {
    sim::order_after(reader.get(), stream.get());
    tiled.pool.use_on(joined.pointer, reader);
    read(reader, joined);
  });
  EXPECT_EQ(violation_text(), "");
}

TEST_F(views, stay_mapped_while_a_graph_has_them) {
  const owned_stream stream = make_stream();
  tiled_pool tiled{stream.get()};
  tiled.open_holes();
  capture active{stream.get()};
  const block captured = tiled.take_view();
  const std::uint64_t page = sim::resolve(captured.pointer, 1).at(0).page;
  give_back(tiled.pool, stream, captured);
  const owned_executable graph = instantiate(active.end());
  tiled.make_many_views();
  // A later view could have been given the same addresses.
  EXPECT_EQ(sim::resolve(captured.pointer, 1).at(0).page, page);
  check(cu().graph_launch(graph.get(), stream.get()));
  EXPECT_EQ(violation_text(), "");
}

TEST_F(views, the_pages_of_an_unfenced_one_serve_the_next_large_block) {
  const owned_stream stream = make_stream();
  tiled_pool tiled{stream.get()};
  tiled.open_holes();
  const block joined = tiled.take_view();
  device_pool& pool = tiled.pool;
  pool.set_limit({});
  pool.reserve(pool.usage().held_bytes + 64 * mib);
  const declaration declared = pool.declare_stream(stream);
  give_back(pool, stream, joined);
  ASSERT_EQ(pool.usage().unfenced_bytes, joined.bytes);
  EXPECT_TRUE(overlap(take(pool, stream, mib), joined));
}

}  // namespace
}  // namespace millpond::test
