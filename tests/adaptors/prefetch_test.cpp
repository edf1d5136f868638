#include "adaptors/upstreams.hpp"

namespace millpond::test {
namespace {

// The upstream's blocks all lie at one address of managed memory.
class prefetching : public pool_test {
 protected:
  void SetUp() override {
    pool_test::SetUp();
    const context_scope scope;
    check(cu().mem_alloc_managed(&address_, mib, CU_MEM_ATTACH_GLOBAL));
    upstream->next = address_;
    upstream->step = 0;
  }
  void TearDown() override {
    {
      const context_scope scope;
      check(cu().mem_free(address_));
    }
    pool_test::TearDown();
  }

  static std::uint64_t prefetches() { return sim::call_count("cuMemPrefetchAsync"); }

  fake_upstream upstream;
  prefetch_adaptor<> adaptor{upstream};

 private:
  CUdeviceptr address_ = 0;
};

TEST_F(prefetching, happens_once_a_block_in_the_context_of_its_stream) {
  const owned_stream stream = make_stream(primary_context(1));
  std::vector<CUcontext> contexts;
  sim::set_hook([&](std::string_view call) {
    if (call == "cuMemPrefetchAsync") contexts.push_back(current_context());
    return 0;
  });
  take_and_free(adaptor, mib, stream);
  adaptor.deallocate_sync(adaptor.allocate_sync(kib), kib);
  sim::set_hook({});
  EXPECT_TRUE(contexts == std::vector({primary_context(1), primary_context(0)}));
  EXPECT_EQ(current_context(), nullptr);
}

TEST_F(prefetching, skips_other_memory_and_leaves_a_capture_valid) {
  const owned_stream stream = make_blocking_stream();
  take_and_free(prefetch_adaptor{device_pool{}}, kib, stream);
  capture recording{stream.get()};
  take_and_free(adaptor, kib, stream);
  adaptor.deallocate_sync(adaptor.allocate_sync(kib), kib);
  EXPECT_EQ(recording.abandon(), CUDA_SUCCESS);
  EXPECT_EQ(prefetches(), 0U);
}

TEST_F(prefetching, that_fails_frees_the_block) {
  std::vector<upstream_call> calls;
  upstream.log_to(calls);
  sim::inject_fault("cuMemPrefetchAsync", CUDA_ERROR_ILLEGAL_ADDRESS);
  EXPECT_THROW(std::ignore = adaptor.allocate(some_stream, kib), cuda_error);
  ASSERT_EQ(calls.size(), 2U);
  EXPECT_NE(calls[1].freed, nullptr);
}

}  // namespace
}  // namespace millpond::test
