// The importer is this process, over a real socket. tests/python/test_sharing.py has several.

#include <filesystem>
#include <future>
#include <stdexcept>
#include <thread>

#include <millpond/imported_block.hpp>

#include "regions/fixture.hpp"

namespace millpond::test {
namespace {

constexpr device_id gpu{0};

filled seen_through(const imported_block& view, const filled& original) {
  EXPECT_EQ(view.size(), original.bytes);
  return {{view.data(), view.size()}, original.seed};
}

imported_block import_of(device_pool& pool, const block& shared) {
  return imported_block{pool.export_block(shared.pointer), gpu};
}

void finish(CUstream stream) { check(cu().stream_synchronize(stream)); }

std::ptrdiff_t open_descriptors() {
  return std::ranges::distance(std::filesystem::directory_iterator{"/proc/self/fd"});
}

using sharing_in_mode = residency_mode_test;
using sharing = residency_test;

TEST_P(sharing_in_mode, both_sides_see_each_others_bytes) {
  device_pool pool = mapped_pool();
  for (const std::size_t bytes : {std::size_t{1}, 3 * kib, 700 * kib, 5 * mib + 1, 70 * mib}) {
    const filled shared = take_filled(pool, first(), bytes);
    finish(first());
    const imported_block view = import_of(pool, shared);
    EXPECT_TRUE(is_intact(second(), seen_through(view, shared))) << bytes;
    const filled answer = fill(second(), {view.data(), view.size()});
    finish(second());
    check_and_drop(pool, first(), {filled{shared, answer.seed}});
  }
}

TEST_P(sharing_in_mode, a_block_of_moved_pages_is_imported_in_its_own_order) {
  device_pool pool = mapped_pool(striped_limit);
  const std::vector<filled> all = take_up_to_a_view(pool, first());
  finish(first());
  EXPECT_TRUE(is_intact(second(), seen_through(import_of(pool, all.back()), all.back())));
  check_and_drop(pool, first(), all);
}

TEST_P(sharing_in_mode, a_freed_block_is_neither_reused_nor_released_until_its_import_ends) {
  device_pool pool = mapped_pool(64 * mib);
  const filled shared = take_filled(pool, first(), 40 * mib);
  finish(first());
  {
    const imported_block view = import_of(pool, shared);
    drop(pool, first(), shared);
    const out_of_memory error = refusal(pool, first(), 40 * mib);
    EXPECT_THAT(error.figures().imported_bytes, about(40 * mib));
    EXPECT_TRUE(mentions(error.what(), "other processes' imports"));
    overwrite_all(pool, first(), mib);
    pool.trim();
    EXPECT_GE(pool.usage().held_bytes, 40 * mib);
    EXPECT_EQ(flaw_in(pool), "");
    EXPECT_TRUE(is_intact(second(), seen_through(view, shared)));
  }
  EXPECT_TRUE(fits(pool, first(), 60 * mib));
  EXPECT_EQ(pool.usage().imported_bytes, 0);
}

TEST_P(sharing_in_mode, a_handle_ends_with_its_block_even_if_the_address_is_used_again) {
  device_pool pool = mapped_pool();
  const block gone = take(pool, first(), mib);
  const std::string stale = pool.export_block(gone.pointer);
  give_back(pool, first(), gone);
  const block next = take(pool, first(), mib);
  EXPECT_NE(pool.export_block(next.pointer), stale);
  EXPECT_TRUE(mentions(thrown<std::runtime_error>([&] { imported_block{stale, gpu}; }), "freed"));
  give_back(pool, first(), next);
}

TEST_P(sharing_in_mode, imported_memory_neither_sleeps_nor_moves) {
  device_pool pool = mapped_pool();
  const filled shared = take_filled_in("a", pool, first(), 8 * mib);
  const std::string handle = pool.export_block(shared.pointer);
  {
    const imported_block view{handle, gpu};
    for (const std::function<void()>& leave : std::vector<std::function<void()>>{
             [] { sleep({"a"}); }, [] { move_to_host({.regions = {"a"}}); },
             [&] { move_to_host({.blocks = {shared.pointer}}); }}) {
      EXPECT_TRUE(mentions(thrown<std::logic_error>(leave), "another process has imported"));
    }
    EXPECT_FALSE(usage_of("a").asleep);
    EXPECT_TRUE(is_intact(second(), seen_through(view, shared)));
  }
  sleep({"a"});
  EXPECT_TRUE(mentions(thrown<std::runtime_error>([&] { imported_block{handle, gpu}; }), "asleep"));
  wake({"a"});
  EXPECT_TRUE(is_intact(second(), seen_through(imported_block{handle, gpu}, shared)));
  check_and_drop(pool, first(), {shared});
}

INSTANTIATE_TEST_SUITE_P(modes, sharing_in_mode, testing::Bool(), mode_name);

TEST_F(sharing, moving_a_neighbour_leaves_an_imported_blocks_pages_alone) {
  device_pool pool = mapped_pool();
  const std::vector<filled> all{take_filled(pool, first(), 3 * mib),
                                take_filled(pool, first(), 9 * mib),
                                take_filled(pool, first(), 3 * mib)};
  finish(first());
  const imported_block view = import_of(pool, all[0]);
  std::ignore = move_to_host({.blocks = {all[1].pointer, all[2].pointer}});
  const filled answer = fill(second(), {view.data(), view.size()});
  finish(second());
  check_and_drop(pool, first(), {filled{all[0], answer.seed}, all[1], all[2]});
}

TEST_F(sharing, an_import_does_not_slip_into_a_sleep_that_is_under_way) {
  device_pool pool = mapped_pool();
  const filled shared = take_filled_in("a", pool, first(), 8 * mib);
  drop(pool, first(), take_filled_in("a", pool, first(), 64 * mib));
  const std::string handle = pool.export_block(shared.pointer);
  paused_call pause{"cuMemUnmap"};
  auto falling = std::async(std::launch::async, [] { sleep({"a"}); });
  EXPECT_TRUE(eventually([&] { return pause.reached(); }));
  auto importing = std::async(std::launch::async, [&] { return imported_block{handle, gpu}; });
  EXPECT_EQ(importing.wait_for(std::chrono::milliseconds{50}), std::future_status::timeout);
  pause.resume();
  EXPECT_NO_THROW(falling.get());
  EXPECT_TRUE(mentions(thrown<std::runtime_error>([&] { importing.get(); }), "asleep"));
  wake({"a"});
  check_and_drop(pool, first(), {shared});
}

TEST_F(sharing, a_block_is_held_until_the_last_of_several_imports_ends) {
  device_pool pool = mapped_pool();
  const block shared = take(pool, first(), 8 * mib);
  std::optional<imported_block> one = import_of(pool, shared);
  std::optional<imported_block> other = import_of(pool, shared);
  give_back(pool, first(), shared);
  one.reset();
  pool.trim();
  EXPECT_EQ(pool.usage().imported_bytes, 8 * mib);
  other.reset();
  pool.trim();
  EXPECT_EQ(pool.usage().held_bytes, 0);
}

TEST_F(sharing, many_blocks_on_a_page_cost_one_import_and_keep_no_descriptor) {
  device_pool pool = mapped_pool();
  const std::vector<block> blocks = take_many(pool, first(), 200, 512);
  std::vector<imported_block> views{import_of(pool, blocks.front())};
  const std::ptrdiff_t descriptors = open_descriptors();
  for (const block& each : blocks) views.push_back(import_of(pool, each));
  EXPECT_EQ(sim::call_count("cuMemImportFromShareableHandle"), 1);
  EXPECT_LE(open_descriptors(), descriptors);
  views.clear();
  give_back(pool, first(), blocks);
}

TEST_F(sharing, one_descriptor_stays_open_until_its_import_ends) {
  device_pool pool = mapped_pool();
  const std::vector<block> blocks = take_many(pool, first(), 3, 40 * mib);
  const imported_block keeps_the_line = import_of(pool, blocks[0]);
  // The simulator keeps a descriptor of its own for each page that it has exported.
  for (const block& each : blocks) std::ignore = import_of(pool, each);
  const std::ptrdiff_t without = open_descriptors();
  std::optional<imported_block> second = import_of(pool, blocks[1]);
  std::optional<imported_block> third = import_of(pool, blocks[2]);
  // The exporter has closed the one before by the time that it answers this.
  second.reset();
  EXPECT_EQ(open_descriptors(), without + 1);
  third.reset();
  EXPECT_EQ(open_descriptors(), without);
  give_back(pool, first(), blocks);
}

TEST_F(sharing, an_import_outlives_the_exporters_pool) {
  std::optional<device_pool> pool = mapped_pool();
  const filled shared = take_filled(*pool, first(), 8 * mib);
  finish(first());
  const std::string handle = pool->export_block(shared.pointer);
  {
    const imported_block view{handle, gpu};
    drop(*pool, first(), shared);
    pool.reset();
    EXPECT_TRUE(is_intact(second(), seen_through(view, shared)));
    EXPECT_TRUE(mentions(thrown<std::runtime_error>([&] {
                           imported_block{handle, gpu};
                         }),
                         "freed"));
  }
}

TEST_F(sharing, an_import_that_ends_during_a_capture_waits_and_spares_it) {
  device_pool pool = mapped_pool();
  const block shared = take(pool, first(), 8 * mib);
  const block other = take(pool, first(), kib);
  std::optional<imported_block> view = import_of(pool, shared);
  give_back(pool, first(), shared);
  {
    const std::shared_ptr<void> capturing = detail::announce_capture(gpu);
    const std::uint64_t waits = sim::call_count("cuCtxSynchronize");
    view.reset();
    EXPECT_EQ(sim::call_count("cuCtxSynchronize"), waits);
    EXPECT_EQ(pool.usage().imported_bytes, 8 * mib);
  }
  std::ignore = import_of(pool, other);
  pool.trim();
  EXPECT_EQ(pool.usage().imported_bytes, 0);
  give_back(pool, first(), other);
}

TEST_F(sharing, an_import_waits_for_the_work_of_the_context_that_ends_it) {
  device_pool pool = mapped_pool();
  const block shared = take(pool, first(), 8 * mib);
  CUcontext own = new_context();
  {
    const context_scope scope{own};
    const owned_stream reader = make_stream(own);
    sim::set_stream_lag(reader.get(), 1000);
    sim::touch(reader.get(), import_of(pool, shared).data(), shared.bytes);
    EXPECT_EQ(sim::violation_count(), 0U);
  }
  check(cu().ctx_destroy(own));
  give_back(pool, first(), shared);
}

TEST_F(sharing, a_driver_fault_in_an_import_leaves_no_hold) {
  device_pool pool = mapped_pool();
  for (const char* call : {"cuMemExportToShareableHandle", "cuMemImportFromShareableHandle",
                           "cuMemAddressReserve", "cuMemMap", "cuMemSetAccess"}) {
    const block shared = take(pool, first(), 70 * mib);
    sim::inject_fault(call, CUDA_ERROR_INVALID_VALUE);
    EXPECT_TRUE(mentions(thrown<std::exception>([&] { import_of(pool, shared); }), call));
    EXPECT_EQ(import_of(pool, shared).size(), shared.bytes);
    give_back(pool, first(), shared);
    pool.trim();
    EXPECT_EQ(pool.usage().held_bytes, 0) << call;
  }
}

TEST_F(sharing, threads_import_while_the_exporter_frees_and_reuses) {
  sim::set_lag(0);
  device_pool pool = mapped_pool(256 * mib);
  std::vector<std::jthread> threads;
  for (std::size_t index = 1; index <= 4; ++index) {
    threads.emplace_back([&pool, index] {
      const owned_stream own = make_stream();
      for (std::size_t round = 0; round < 25; ++round) {
        const filled shared = take_filled(pool, own.get(), index * (round % 2 != 0 ? mib : kib));
        finish(own.get());
        const imported_block view = import_of(pool, shared);
        drop(pool, own.get(), shared);
        cycle(pool, own.get(), shared.bytes);
        EXPECT_TRUE(looks_intact(own.get(), seen_through(view, shared)));
      }
    });
  }
  threads.clear();
  EXPECT_EQ(flaw_in(pool), "");
}

TEST_F(sharing, what_cannot_be_exported_is_refused_with_the_cause) {
  const auto refusal_of = [](device_pool& pool, const void* pointer) {
    return thrown<std::invalid_argument>([&] { std::ignore = pool.export_block(pointer); });
  };
  device_pool pool = mapped_pool();
  const block moved = take(pool, first(), 8 * mib);
  EXPECT_NE(refusal_of(pool, static_cast<char*>(moved.pointer) + 512), "");
  std::ignore = move_to_host({.blocks = {moved.pointer}});
  EXPECT_TRUE(mentions(refusal_of(pool, moved.pointer), "host pages"));
  give_back(pool, first(), moved);

  device_pool of_chunks = make_pool(pool_backend::chunks);
  const block plain = take(of_chunks, first(), mib);
  EXPECT_TRUE(mentions(refusal_of(of_chunks, plain.pointer), "cudaIpcGetMemHandle"));
  give_back(of_chunks, first(), plain);
}

TEST_F(sharing, a_damaged_handle_opens_nothing) {
  device_pool pool = mapped_pool();
  const block shared = take(pool, first(), kib);
  const std::string handle = pool.export_block(shared.pointer);
  for (std::size_t length = 0; length < handle.size(); ++length) {
    EXPECT_THROW((imported_block{handle.substr(0, length), gpu}), std::invalid_argument) << length;
  }
  // The first digit of each field.
  for (std::size_t end = handle.find(':') + 17; end <= handle.size(); end += 17) {
    std::string changed = handle;
    changed[end - 16] = changed[end - 16] == 'f' ? 'e' : 'f';
    EXPECT_THROW((imported_block{changed, gpu}), std::exception) << changed;
  }
  EXPECT_EQ(imported_block(" " + handle + "\r\n", gpu).size(), kib);
  give_back(pool, first(), shared);
  pool.trim();
  EXPECT_EQ(pool.usage().held_bytes, 0);
}

}  // namespace
}  // namespace millpond::test
