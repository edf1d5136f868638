#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <string>
#include <vector>

#include "pool/blocks.hpp"
#include "support/reports.hpp"

namespace millpond::test {

/// A test also fails on a violation, and on a report that it didn't take.
class check_test : public testing::Test {
 protected:
  check_test() {
    set_up_devices();
    setenv("NVTX_INJECTION64_PATH", MILLPOND_NVTX_TOOL, 1);
    first_ = make_stream();
    second_ = make_stream();
  }

  ~check_test() override {
    unsetenv("MILLPOND_CONF");
    sim::clear_faults();
    drain_devices();
    EXPECT_EQ(violation_text(), "");
    EXPECT_EQ(reports_.take_text(), "");
    EXPECT_EQ(sim::memory().held_bytes, 0);
  }

  static device_pool pool_with(const std::string& settings = "check:on") {
    setenv("MILLPOND_CONF", settings.c_str(), 1);
    return device_pool{device_id{0}};
  }

  static char* get(device_pool& pool, stream_ref stream, std::size_t bytes) {
    return static_cast<char*>(pool.allocate(stream, bytes));
  }

  /// Unlike `write`, it changes the bytes.
  static void poke(stream_ref stream, const char* target, std::size_t bytes = 1) {
    const context_scope scope;
    check(cu().memset_async(as_address(target), 1, bytes, stream.get()));
  }

  /// Expects one report since the last call, and returns its message.
  std::string only_report(error_kind kind, const void* pointer) {
    const std::vector<error_report> found = reports_.take();
    EXPECT_EQ(found.size(), 1);
    if (found.empty()) return {};
    EXPECT_EQ(found[0].kind, kind) << found[0].message;
    EXPECT_EQ(found[0].pointer, pointer);
    return found[0].message;
  }

  [[nodiscard]] CUstream first() const { return first_.get(); }
  [[nodiscard]] CUstream second() const { return second_.get(); }
  report_log& reports() { return reports_; }

 private:
  report_log reports_;
  owned_stream first_;
  owned_stream second_;
};

}  // namespace millpond::test
