#include "adaptors/upstreams.hpp"

namespace millpond::test {
namespace {

using limits = pool_test;

TEST_F(limits, admit_the_last_byte_and_explain_the_next) {
  limit_adaptor limited{device_pool{device_id{1}}, 1000};
  void* const first = limited.allocate_sync(999);
  take_and_free(limited, 1);
  try {
    take_and_free(limited, 2);
    ADD_FAILURE() << "The limit was passed.";
  } catch (const out_of_memory& error) {
    EXPECT_EQ(error.reason(), out_of_memory_reason::limit);
    EXPECT_EQ(error.figures().requested_bytes, 2U);
    EXPECT_EQ(error.figures().live_bytes, 999U);
    EXPECT_TRUE(error.figures().limit == 1000U && error.figures().device == device_id{1});
  }
  limited.deallocate_sync(first, 999);
  take_and_free(limited, limited.limit());
  EXPECT_EQ(limited.live_bytes(), 0U);
}

TEST_F(limits, are_not_used_up_by_a_request_that_the_upstream_refuses) {
  const fake_upstream upstream;
  upstream->hook = [](const upstream_call&) { throw cuda_error{700, "broken"}; };
  limit_adaptor limited{upstream, 1000};
  EXPECT_THROW(take_and_free(limited, 600), cuda_error);
  EXPECT_EQ(limited.live_bytes(), 0U);
}

TEST_F(limits, are_filled_exactly_by_threads_while_others_ask_for_too_much) {
  limit_adaptor limited{fake_upstream{}, 6000};
  on_threads(4, [&](unsigned index) {
    for (int call = 0; call < 2000; ++call) {
      if (index == 0) {
        ASSERT_THROW(take_and_free(limited, 6001), out_of_memory);
      } else {
        ASSERT_NO_THROW(std::ignore = limited.allocate(some_stream, 1));
      }
    }
  });
  EXPECT_THROW(take_and_free(limited, 1), out_of_memory);
}

TEST_F(limits, count_a_block_for_as_long_as_the_upstream_has_it_out) {
  const fake_upstream upstream;
  limit_adaptor limited{upstream, 10};
  int calls = 0;
  upstream->hook = [&](const upstream_call& /*call*/) {
    ++calls;
    on_other_thread([&] { EXPECT_THROW(take_and_free(limited, 5), out_of_memory); });
  };
  take_and_free(limited, 6);
  EXPECT_EQ(calls, 2);
}

TEST_F(limits, under_a_pool_make_it_drop_its_idle_memory) {
  const owned_stream stream = make_stream();
  caching_pool pool{limit_adaptor{device_pool{}, gib}};
  take_and_free(pool, 512 * mib, stream);
  EXPECT_NO_THROW(take_and_free(pool, 768 * mib, stream));
  pool.release();
}

}  // namespace
}  // namespace millpond::test
