#pragma once

#include <gtest/gtest.h>

#include <optional>

#include "support/driver.hpp"
#include "support/simulation.hpp"

namespace millpond::test {

/// Two devices of 64 GiB with the first one current, two streams and a page.
class simulator_fixture : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_TRUE(simulated()) << "set MILLPOND_DRIVER=simulated";
    sim::configure({{.total_bytes = 64 * gib}, {.total_bytes = 64 * gib}});
    scope_.emplace();
    a_ = make_stream();
    b_ = make_stream();
    page_.emplace();
    sim::reset();
  }

  [[nodiscard]] CUstream a() const { return a_.get(); }
  [[nodiscard]] CUstream b() const { return b_.get(); }
  [[nodiscard]] mapped_page& page() { return *page_; }
  void write(sim::stream_name stream) { sim::touch(stream, page().data(), 256); }

 private:
  std::optional<context_scope> scope_;
  owned_stream a_;
  owned_stream b_;
  std::optional<mapped_page> page_;
};

}  // namespace millpond::test
