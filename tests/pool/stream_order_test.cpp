// A freed block reaches another stream or the driver only after the work queued before the free.

#include "pool/fixture.hpp"
#include "pool/per_thread_source.hpp"

namespace millpond::test {
namespace {

/// Each test frees blocks and lets a rival write to all that the pool will give, which the limit
/// makes sure includes them. The checker then finds any write that isn't ordered.
class stream_order : public setting_test {
 protected:
  static constexpr std::size_t limit = 256 * mib;

  /// Runs `body` on a new pool for each block size, with work that ends at once and with work that
  /// lags.
  static void each_case(const std::function<void(device_pool&, std::size_t)>& body) {
    for (const std::uint64_t lag : {std::uint64_t{0}, until_awaited}) {
      for (const std::size_t bytes : {4 * kib, mib, 160 * mib}) {
        SCOPED_TRACE(format_size(bytes) + (lag == 0 ? "" : ", lagging"));
        sim::set_lag(lag);
        device_pool pool = make_pool(backend(), limit);
        body(pool, bytes);
        ASSERT_EQ(violation_text(), "");
      }
    }
  }

  /// `others` streams of the test's kind have freed blocks.
  static void overwrite_on(stream_ref stream, device_pool& pool, std::size_t bytes,
                           std::size_t others = 1, allocation how = allocation::stream_ordered) {
    EXPECT_GE(overwrite_all(pool, stream, bytes, how), limit - allowance(others) - 4 * mib);
  }

  static void rival_overwrites(device_pool& pool, std::size_t bytes, std::size_t others = 1) {
    overwrite_on(test_stream{pool, kind()}, pool, bytes, others);
  }

  /// The per-thread stream can't be declared.
  static void age_if_old(device_pool& pool, stream_ref stream) {
    if (kind() == stream_kind::old) make_kind(pool, stream, kind()).end();
  }
};

TEST_P(stream_order, another_stream_waits_for_the_work_before_the_free) {
  each_case([](device_pool& pool, std::size_t bytes) {
    const test_stream first{pool, kind()};
    cycle(pool, first, bytes);
    rival_overwrites(pool, bytes);
  });
}

TEST_P(stream_order, an_earlier_fence_does_not_cover_a_later_free) {
  each_case([](device_pool& pool, std::size_t bytes) {
    const test_stream first{pool, kind()};
    const test_stream rival{pool, kind()};
    for (int round = 0; round < 2; ++round) {
      cycle(pool, first, bytes, 3);
      overwrite_on(rival, pool, bytes);
      pool.trim(limit);
    }
  });
}

TEST_P(stream_order, a_stream_gets_its_own_block_back_without_a_host_wait) {
  each_case([](device_pool& pool, std::size_t bytes) {
    const test_stream only{pool, kind()};
    cycle(pool, only, bytes);
    const yielding_gate gate{only.get()};
    cycle(pool, only, bytes, 5);
    EXPECT_FALSE(gate.host_waited());
  });
}

TEST_P(stream_order, order_holds_through_streams_that_only_pass_the_block_on) {
  each_case([](device_pool& pool, std::size_t bytes) {
    const test_stream first{pool, kind()};
    const test_stream second{pool, kind()};
    const test_stream third{pool, kind()};
    cycle(pool, first, bytes);
    pool.deallocate(second, pool.allocate(second, bytes), bytes);
    pool.deallocate(third, pool.allocate(third, bytes), bytes);
    rival_overwrites(pool, bytes, 3);
  });
}

TEST_P(stream_order, the_stream_of_the_free_counts_not_that_of_the_allocation) {
  each_case([](device_pool& pool, std::size_t bytes) {
    const test_stream producer{pool, kind()};
    const test_stream consumer{pool, kind()};
    const block passed = take(pool, producer, bytes);
    sim::order_after(consumer.get(), producer.get());
    give_back(pool, consumer, passed);
    overwrite_on(producer, pool, bytes);
  });
}

TEST_P(stream_order, the_rest_of_a_split_block_stays_behind_its_fence) {
  each_case([](device_pool& pool, std::size_t bytes) {
    const test_stream first{pool, kind()};
    const test_stream second{pool, kind()};
    cycle(pool, first, bytes);
    const block part = take(pool, second, bytes * 5 / 8);
    const test_stream rival{pool, kind()};
    EXPECT_GE(overwrite_all(pool, rival, bytes / 4), limit - part.bytes - allowance(2) - 4 * mib);
    give_back(pool, second, part);
  });
}

TEST_P(stream_order, merged_neighbours_keep_the_order_of_both_their_streams) {
  each_case([](device_pool& pool, std::size_t bytes) {
    const test_stream even{pool, kind()};
    const test_stream odd{pool, kind()};
    const std::vector<block> parts = take_many(pool, even, 16, bytes / 16);
    sim::order_after(odd.get(), even.get());
    for (std::size_t i = 0; i < parts.size(); ++i)
      give_back(pool, i % 2 == 0 ? even : odd, parts[i]);
    overwrite_on(even, pool, bytes);
  });
}

TEST_P(stream_order, reused_stream_handle_waits_for_the_old_stream) {
  each_case([](device_pool& pool, std::size_t bytes) {
    std::optional<test_stream> stream{std::in_place, pool, kind()};
    CUstream handle = stream->get();
    cycle(pool, *stream, bytes);
    stream.reset();
    const owned_stream heir = make_stream();
    ASSERT_EQ(heir.get(), handle);
    overwrite_on(heir, pool, bytes);
  });
}

TEST_P(stream_order, a_destroyed_stream_is_not_touched_and_its_work_is_awaited) {
  each_case([](device_pool& pool, std::size_t bytes) {
    const test_stream rival{pool, kind()};
    cycle(pool, test_stream{pool, kind()}, bytes);
    overwrite_on(rival, pool, bytes);
  });
}

TEST_P(stream_order, a_stream_whose_id_is_unknown_is_not_taken_for_the_last_of_its_handle) {
  each_case([](device_pool& pool, std::size_t bytes) {
    cycle(pool, test_stream{pool, kind()}, bytes);
    const owned_stream heir = make_stream();
    sim::inject_fault("cuStreamGetId", CUDA_ERROR_UNKNOWN);
    refused([&] { cycle(pool, heir, bytes); });
    sim::clear_faults();
    overwrite_on(heir, pool, bytes);
  });
}

TEST_P(stream_order, a_free_that_cannot_be_fenced_is_not_reused_unordered) {
  for (const char* call :
       {"cuStreamIsCapturing", "cuStreamGetId", "cuEventCreate", "cuEventRecord"}) {
    SCOPED_TRACE(call);
    each_case([&](device_pool& pool, std::size_t bytes) {
      const test_stream first{pool, kind()};
      const block lost = take(pool, first, bytes);
      sim::inject_fault(call, CUDA_ERROR_UNKNOWN, 1, 100);
      give_back(pool, first, lost);
      sim::clear_faults();
      EXPECT_GE(overwrite_all(pool, make_stream(), bytes), limit - bytes - allowance(1) - 4 * mib);
      for (const error_report& report : take_reports()) {
        EXPECT_EQ(report.kind, error_kind::driver_failure);
      }
    });
  }
}

TEST_P(stream_order, the_legacy_stream_is_not_ordered_with_a_non_blocking_one) {
  each_case([](device_pool& pool, std::size_t bytes) {
    const declaration declared = make_kind(pool, stream_ref::legacy(), kind());
    cycle(pool, stream_ref::legacy(), bytes);
    rival_overwrites(pool, bytes);
    overwrite_on(stream_ref::legacy(), pool, bytes);
  });
}

TEST_P(stream_order, per_thread_streams_of_two_threads_are_two_streams) {
  each_case([](device_pool& pool, std::size_t bytes) {
    on_other_thread([&] {
      age_if_old(pool, stream_ref::per_thread());
      cycle(pool, stream_ref::per_thread(), bytes);
    });
    on_other_thread([&] { overwrite_on(stream_ref::per_thread(), pool, bytes); });
  });
}

TEST_P(stream_order, the_null_stream_means_what_it_does_in_each_source_file) {
  ASSERT_TRUE(stream_ref{} == stream_ref::legacy());
  ASSERT_TRUE(null_stream_of_per_thread_source() == stream_ref::per_thread());
  each_case([](device_pool& pool, std::size_t bytes) {
    age_if_old(pool, {});
    cycle(pool, {}, bytes);
    for (int i = 0; i < 2; ++i) {
      on_other_thread([&] { overwrite_on(null_stream_of_per_thread_source(), pool, bytes, 2); });
    }
  });
}

TEST_P(stream_order, synchronous_allocate_gives_memory_that_any_stream_may_use) {
  each_case([](device_pool& pool, std::size_t bytes) {
    const test_stream first{pool, kind()};
    cycle(pool, first, bytes);
    overwrite_on(make_stream(), pool, bytes, 1, allocation::synchronous);
  });
}

TEST_P(stream_order, synchronous_free_follows_the_legacy_stream_and_blocking_streams) {
  each_case([](device_pool& pool, std::size_t bytes) {
    const declaration declared = make_kind(pool, stream_ref::legacy(), kind());
    const owned_stream blocking = make_blocking_stream();
    const block used{pool.allocate_sync(bytes), bytes};
    write(stream_ref::legacy(), used);
    write(blocking, used);
    pool.deallocate_sync(used.pointer, bytes);
    overwrite_on(make_stream(), pool, bytes, 1, allocation::synchronous);
  });
}

TEST_P(stream_order, use_on_covers_each_stream_up_to_the_free) {
  each_case([](device_pool& pool, std::size_t bytes) {
    const test_stream owner{pool, kind()};
    const test_stream early{pool, kind()};
    const test_stream late{pool, kind()};
    const block shared = take(pool, owner, bytes);
    for (CUstream reader : {early.get(), late.get()}) sim::order_after(reader, owner.get());
    read(early, shared);
    for (CUstream reader : {early.get(), late.get(), late.get(), owner.get()}) {
      pool.use_on(shared.pointer, reader);
    }
    read(late, shared);
    pool.deallocate(owner, shared.pointer, bytes);
    overwrite_on(owner, pool, bytes, 2);
  });
}

TEST_P(stream_order, a_stream_named_in_use_on_still_waits_for_the_freeing_one) {
  each_case([](device_pool& pool, std::size_t bytes) {
    const test_stream owner{pool, kind()};
    const test_stream reader{pool, kind()};
    const block shared = take(pool, owner, bytes);
    pool.use_on(shared.pointer, reader);
    give_back(pool, owner, shared);
    overwrite_on(reader, pool, bytes);
  });
}

TEST_P(stream_order, use_on_ends_with_the_free) {
  each_case([](device_pool& pool, std::size_t bytes) {
    const test_stream owner{pool, kind()};
    {
      const test_stream reader{pool, kind()};
      const block shared = take(pool, owner, bytes);
      pool.use_on(shared.pointer, reader);
      sim::order_after(reader.get(), owner.get());
      read(reader, shared);
      pool.deallocate(owner, shared.pointer, bytes);
    }
    for (int round = 0; round < 2; ++round) overwrite_on(owner, pool, bytes);
  });
}

TEST_P(stream_order, use_on_the_per_thread_stream_means_that_of_the_caller) {
  each_case([](device_pool& pool, std::size_t bytes) {
    const test_stream owner{pool, kind()};
    const block shared = take(pool, owner, bytes);
    sim::order_after(CU_STREAM_PER_THREAD, owner.get());
    if (refused([&] { pool.use_on(shared.pointer, stream_ref::per_thread()); })) return;
    read(stream_ref::per_thread(), shared);
    on_other_thread([&] { pool.deallocate(owner, shared.pointer, bytes); });
    // No call can fence another thread's stream, so the block may stay out of reach.
    EXPECT_GE(overwrite_all(pool, owner, bytes), limit - bytes - 4 * mib);
  });
}

TEST_P(stream_order, trim_gives_pages_to_the_driver_only_after_their_work) {
  each_case([](device_pool& pool, std::size_t bytes) {
    const test_stream living{pool, kind()};
    cycle(pool, living, bytes);
    cycle(pool, test_stream{pool, kind()}, bytes);
    pool.trim();
    EXPECT_EQ(pool.usage().held_bytes, 0U);
  });
}

INSTANTIATE_TEST_SUITE_P(, stream_order, each_backend_and_stream_kind(),
                         testing::PrintToStringParamName{});

}  // namespace
}  // namespace millpond::test
