// Memory that a graph uses stays with the graph, and comes back after it.

#include <stdexcept>

#include "pool/fixture.hpp"

namespace millpond::test {
namespace {

/// The checker finds a block that was reused too early when the graph is launched afterwards, on a
/// stream that is ordered with nothing.
class graph_memory : public setting_test {
 protected:
  static constexpr std::size_t limit = 128 * mib;

  static void each_size(const std::function<void(device_pool&, CUstream, std::size_t)>& body) {
    sim::set_lag(until_awaited);
    for (const std::size_t bytes : {4 * kib, 4 * mib, 80 * mib}) {
      SCOPED_TRACE(format_size(bytes));
      device_pool pool = make_pool(backend(), limit);
      body(pool, test_stream{pool, kind()}.get(), bytes);
      ASSERT_EQ(violation_text(), "");
      synchronize();
      pool.trim();
      EXPECT_EQ(pool.usage().held_bytes, 0U);
      EXPECT_EQ(pool.usage().graph_bytes, 0U);
    }
  }

  static declaration announce(device_pool& pool) {
    return kind() == stream_kind::declared ? pool.announce_capture() : declaration{};
  }

  static owned_executable record(device_pool& pool, CUstream stream,
                                 const std::function<void()>& body) {
    const declaration announced = announce(pool);
    capture active{stream};
    body();
    return instantiate(active.end());
  }

  static void launch(const owned_executable& graph, CUstream stream = make_stream().get()) {
    check(cu().graph_launch(graph.get(), stream));
  }

  static std::size_t rival_overwrites(device_pool& pool, std::size_t bytes) {
    return overwrite_all(pool, make_stream(), bytes);
  }
};

TEST_P(graph_memory, is_out_of_reach_until_graph_executable_and_launches_are_gone) {
  each_size([](device_pool& pool, CUstream stream, std::size_t bytes) {
    declaration announced = announce(pool);
    capture active{stream};
    cycle(pool, stream, bytes);
    EXPECT_LE(rival_overwrites(pool, bytes), limit - bytes);
    owned_graph graph = active.end();
    announced.end();
    EXPECT_LE(overwrite_all(pool, stream, bytes), limit - bytes);

    owned_executable executable = instantiate(graph);
    graph.reset();
    pool.trim();
    EXPECT_LE(rival_overwrites(pool, bytes), limit - bytes);

    const owned_stream launcher = make_stream();
    yielding_gate gate{launcher.get()};
    launch(executable, launcher.get());
    executable.reset();
    rival_overwrites(pool, bytes);
    gate.open();
    synchronize();
    EXPECT_GE(overwrite_all(pool, stream, limit), limit - 4 * mib);
  });
}

TEST_P(graph_memory, is_counted_in_usage_and_in_the_error) {
  each_size([](device_pool& pool, CUstream stream, std::size_t bytes) {
    const owned_executable graph = record(pool, stream, [&] { cycle(pool, stream, bytes); });
    EXPECT_EQ(pool.usage().live_blocks, 0U);
    EXPECT_GE(pool.usage().graph_bytes, bytes);
    EXPECT_GE(refusal(pool, stream, limit).figures().graph_bytes, bytes);
  });
}

TEST_P(graph_memory, an_outside_block_freed_in_a_capture_stays_with_the_graph) {
  each_size([](device_pool& pool, CUstream stream, std::size_t bytes) {
    const block input = take(pool, stream, bytes);
    const owned_executable graph = record(pool, stream, [&] { give_back(pool, stream, input); });
    synchronize();
    overwrite_all(pool, stream, bytes);
    launch(graph);
  });
}

TEST_P(graph_memory, an_outside_block_freed_in_a_capture_still_waits_for_its_earlier_work) {
  each_size([](device_pool& pool, CUstream stream, std::size_t bytes) {
    const block input = take(pool, stream, bytes);
    record(pool, stream, [&] { give_back(pool, stream, input); });
    rival_overwrites(pool, bytes);
  });
}

TEST_P(graph_memory, a_captured_block_freed_outside_stays_with_the_graph) {
  each_size([](device_pool& pool, CUstream stream, std::size_t bytes) {
    block output;
    const owned_executable graph =
        record(pool, stream, [&] { output = take(pool, stream, bytes); });
    pool.deallocate(stream, output.pointer, bytes);
    overwrite_all(pool, stream, bytes);
    pool.trim();
    rival_overwrites(pool, bytes);
    launch(graph);
  });
}

TEST_P(graph_memory, a_captured_block_outlives_its_graph_until_it_is_freed) {
  each_size([](device_pool& pool, CUstream stream, std::size_t bytes) {
    block output;
    launch(record(pool, stream, [&] { output = take(pool, stream, bytes); }));
    pool.trim();
    rival_overwrites(pool, bytes);
    synchronize();
    give_back(pool, stream, output);
    EXPECT_GE(rival_overwrites(pool, bytes), limit - allowance(1) - 4 * mib);
  });
}

TEST_P(graph_memory, a_request_that_fails_for_a_graphs_sake_leaves_the_pool_no_larger) {
  device_pool pool = make_pool(backend(), gib);
  const test_stream stream{pool, kind()};
  const owned_executable graph =
      record(pool, stream.get(), [&] { cycle(pool, stream, 300 * mib); });
  const std::size_t held = pool.usage().held_bytes;
  EXPECT_THROW(std::ignore = pool.allocate(stream, 800 * mib), out_of_memory);
  EXPECT_LE(pool.usage().held_bytes, held);
}

TEST_P(graph_memory, a_block_passed_from_one_graph_to_another_waits_for_both) {
  for (const std::size_t survivor : {0U, 1U}) {
    each_size([&](device_pool& pool, CUstream stream, std::size_t bytes) {
      block passed;
      owned_executable graphs[] = {
          record(pool, stream, [&] { passed = take(pool, stream, bytes); }),
          record(pool, stream, [&] { give_back(pool, stream, passed); })};
      graphs[1 - survivor].reset();
      pool.trim();
      rival_overwrites(pool, bytes);
      launch(graphs[survivor]);
    });
  }
}

TEST_P(graph_memory, a_capture_takes_nothing_that_earlier_work_may_still_use) {
  each_size([](device_pool& pool, CUstream stream, std::size_t bytes) {
    const test_stream other{pool, kind()};
    cycle(pool, other, bytes);
    cycle(pool, stream, bytes);
    launch(record(pool, stream, [&] {
      EXPECT_GE(overwrite_all(pool, stream, bytes), limit - allowance(2) - 4 * mib);
    }));
  });
}

TEST_P(graph_memory, a_capture_reuses_its_own_frees) {
  each_size([](device_pool& pool, CUstream stream, std::size_t bytes) {
    launch(record(pool, stream, [&] { cycle(pool, stream, bytes, 100); }));
  });
}

TEST_P(graph_memory, the_next_capture_on_a_stream_does_not_reuse_those_of_the_last) {
  each_size([](device_pool& pool, CUstream stream, std::size_t bytes) {
    const owned_executable first = record(pool, stream, [&] { cycle(pool, stream, bytes); });
    launch(record(pool, stream, [&] { overwrite_all(pool, stream, bytes); }));
    launch(first);
  });
}

TEST_P(graph_memory, branches_of_a_capture_share_no_block) {
  each_size([](device_pool& pool, CUstream stream, std::size_t bytes) {
    const test_stream branch{pool, kind()};
    launch(record(pool, stream, [&] {
      wait_for_stream(branch.get(), stream);
      cycle(pool, stream, bytes);
      overwrite_all(pool, branch, bytes);
      wait_for_stream(stream, branch.get());
    }));
  });
}

TEST_P(graph_memory, a_branch_with_the_handle_of_a_dead_branch_does_not_get_its_blocks) {
  each_size([](device_pool& pool, CUstream stream, std::size_t bytes) {
    launch(record(pool, stream, [&] {
      const owned_event start = record_event(stream);
      for (int round = 0; round < 2; ++round) {
        const owned_stream branch = make_stream();
        check(cu().stream_wait_event(branch.get(), start.get(), 0));
        EXPECT_TRUE(fits(pool, branch, bytes / 2));
        wait_for_stream(stream, branch.get());
      }
    }));
  });
}

TEST_P(graph_memory, use_on_a_capturing_stream_ties_the_block_to_the_graph) {
  for (const bool freed_during : {true, false}) {
    SCOPED_TRACE(freed_during ? "freed during the capture" : "freed after the capture");
    each_size([&](device_pool& pool, CUstream stream, std::size_t bytes) {
      const test_stream owner{pool, kind()};
      const block shared = take(pool, owner, bytes);
      synchronize();
      const owned_executable graph = record(pool, stream, [&] {
        pool.use_on(shared.pointer, stream);
        read(stream, shared);
        if (freed_during) pool.deallocate(owner, shared.pointer, bytes);
      });
      if (!freed_during) pool.deallocate(owner, shared.pointer, bytes);
      overwrite_all(pool, owner, bytes);
      launch(graph);
    });
  }
}

TEST_P(graph_memory, use_on_a_stream_that_captures_later_covers_its_work_before_and_in_it) {
  for (const bool keep_graph : {true, false}) {
    each_size([&](device_pool& pool, CUstream stream, std::size_t bytes) {
      const test_stream owner{pool, kind()};
      const block shared = take(pool, owner, bytes);
      synchronize();
      pool.use_on(shared.pointer, stream);
      read(stream, shared);
      owned_executable graph = record(pool, stream, [&] {
        read(stream, shared);
        pool.deallocate(owner, shared.pointer, bytes);
      });
      if (!keep_graph) graph.reset();
      overwrite_all(pool, owner, bytes);
      if (keep_graph) launch(graph);
    });
  }
}

TEST_P(graph_memory, use_on_an_outside_stream_holds_for_a_free_in_a_capture) {
  each_size([](device_pool& pool, CUstream stream, std::size_t bytes) {
    const test_stream reader{pool, kind()};
    const block shared = take(pool, stream, bytes);
    synchronize();
    pool.use_on(shared.pointer, reader);
    read(reader, shared);
    launch(record(pool, stream, [&] {
      pool.deallocate(stream, shared.pointer, bytes);
      overwrite_all(pool, stream, bytes);
    }));
    check(cu().stream_synchronize(stream));
    rival_overwrites(pool, bytes);
  });
}

TEST_P(graph_memory, a_stream_that_joins_the_capture_after_use_on_keeps_its_earlier_work_covered) {
  each_size([](device_pool& pool, CUstream stream, std::size_t bytes) {
    const test_stream eager{pool, kind()};
    const declaration announced = announce(pool);
    capture active{stream};
    const block shared{pool.allocate(stream, bytes), bytes};
    pool.use_on(shared.pointer, eager);
    write(eager, shared);
    wait_for_stream(eager.get(), stream);
    pool.deallocate(stream, shared.pointer, bytes);
    wait_for_stream(stream, eager.get());
    active.end();
    rival_overwrites(pool, bytes);
  });
}

TEST_P(graph_memory, stays_with_the_graph_when_the_driver_fails_in_its_free) {
  for (const std::uint64_t failures : {1U, 2U}) {
    device_pool pool = make_pool(backend(), limit);
    const test_stream stream{pool, kind()};
    const block used = take(pool, stream, 4 * mib);
    synchronize();
    const owned_executable graph = record(pool, stream.get(), [&] {
      sim::inject_fault("cuUserObjectCreate", CUDA_ERROR_OUT_OF_MEMORY, 1, failures);
      give_back(pool, stream, used);
    });
    EXPECT_EQ(take_reports().size(), failures);
    cycle(pool, stream, 256);
    rival_overwrites(pool, used.bytes);
    pool.trim();
    rival_overwrites(pool, used.bytes);
    launch(graph);
    ASSERT_EQ(violation_text(), "") << failures << " failures";
    synchronize();
  }
}

TEST_P(graph_memory, comes_back_when_an_exception_abandons_the_capture) {
  each_size([](device_pool& pool, CUstream stream, std::size_t bytes) {
    const auto fail = [&] {
      cycle(pool, stream, bytes);
      throw std::domain_error{"abandoned"};
    };
    EXPECT_THROW(record(pool, stream, fail), std::domain_error);
    EXPECT_GE(rival_overwrites(pool, bytes), limit - allowance(1) - 4 * mib);
  });
}

TEST_P(graph_memory, blocks_can_be_freed_on_a_ruined_capture) {
  each_size([](device_pool& pool, CUstream stream, std::size_t bytes) {
    const block before = take(pool, stream, bytes / 2);
    const declaration announced = announce(pool);
    capture active{stream};
    const block during = take(pool, stream, bytes / 2);
    ASSERT_NE(cu().stream_synchronize(stream), CUDA_SUCCESS);
    for (const block each : {before, during}) pool.deallocate(stream, each.pointer, each.bytes);
    refused([&] { pool.deallocate(stream, pool.allocate(stream, 256), 256); });
    EXPECT_EQ(active.abandon(), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    EXPECT_EQ(pool.usage().live_blocks, 0U);
    rival_overwrites(pool, bytes / 2);
  });
}

TEST_P(graph_memory, outlives_its_pool) {
  owned_executable graph;
  {
    device_pool pool = make_pool(backend());
    const test_stream stream{pool, kind()};
    graph = record(pool, stream.get(), [&] { cycle(pool, stream, 4 * mib); });
  }
  drain_devices();
  launch(graph);
  EXPECT_GE(sim::memory().held_bytes, 4 * mib);
  graph.reset();
  drain_devices();
  EXPECT_EQ(sim::memory().held_bytes, 0U);
}

INSTANTIATE_TEST_SUITE_P(, graph_memory, each_backend_and_stream_kind(),
                         testing::PrintToStringParamName{});

}  // namespace
}  // namespace millpond::test
