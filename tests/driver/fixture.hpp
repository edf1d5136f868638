#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <optional>
#include <thread>
#include <utility>

#include "support/driver.hpp"

namespace millpond::test {

inline constexpr auto global = CU_STREAM_CAPTURE_MODE_GLOBAL;
inline constexpr auto thread_local_mode = CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
inline constexpr auto relaxed = CU_STREAM_CAPTURE_MODE_RELAXED;

/// What a call returned, and then what ending the capture returned.
using outcome = std::pair<int, int>;
inline constexpr outcome harmless{0, 0};
constexpr outcome ruins(CUresult result) { return {result, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED}; }
inline constexpr outcome barred = ruins(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);

using action = std::function<CUresult()>;

inline action in_mode(CUstreamCaptureMode thread_mode, const action& body) {
  return [=] {
    CUstreamCaptureMode mode = thread_mode;
    check(cu().exchange_capture_mode(&mode));
    const CUresult result = body();
    check(cu().exchange_capture_mode(&mode));
    return result;
  };
}

inline action on_other_thread(const action& body) {
  return [=] {
    CUresult result = CUDA_ERROR_UNKNOWN;
    std::thread{[&] {
      const context_scope scope;
      result = body();
    }}.join();
    return result;
  };
}

using owned_pool = owned<CUmemoryPool, &driver_calls::mem_pool_destroy>;

inline owned_pool make_driver_pool() {
  CUmemPoolProps properties{};
  properties.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, 0};
  CUmemoryPool pool = nullptr;
  check(cu().mem_pool_create(&pool, &properties));
  return owned_pool{pool};
}

class MILLPOND_SUITE : public testing::Test {  // NOLINT(readability-identifier-naming)
 protected:
  void SetUp() override {
    if (!have_device()) GTEST_SKIP() << "there is no GPU";
    scope_.emplace();
    stream_ = make_stream();
    other_ = make_stream();
    page_.emplace();
    // The first memset loads a kernel, which may wait for the device.
    check(work(stream()));
    synchronize();
  }

  void TearDown() override {
    if (scope_) synchronize();
  }

  [[nodiscard]] CUstream stream() const { return stream_.get(); }
  [[nodiscard]] CUstream other() const { return other_.get(); }
  [[nodiscard]] mapped_page& page() { return *page_; }
  CUresult work(CUstream on) { return cu().memset_async(page().address(), 1, 256, on); }

  outcome during_capture(const action& body, CUstreamCaptureMode mode = global,
                         CUstream on = nullptr) {
    if (on == nullptr) on = stream();
    capture active{on, mode};
    check(work(on));
    const CUresult result = body();
    return {result, active.abandon()};
  }

 private:
  std::optional<context_scope> scope_;
  owned_stream stream_;
  owned_stream other_;
  std::optional<mapped_page> page_;
};

}  // namespace millpond::test
