#pragma once

#include <gtest/gtest.h>

#include <cstddef>
#include <memory>

#include "conformance/subjects.hpp"

namespace millpond::test {

/// A test also fails on an error report that it didn't take and, on the simulator, on a violation
/// or on memory that outlives it. Device 0 is current.
class conformance : public testing::TestWithParam<subject> {
 public:
  conformance();
  ~conformance() override;

 protected:
  void SetUp() override;
  void TearDown() override;

  struct state;
  state& bench() { return *state_; }

 private:
  std::unique_ptr<state> state_;
};

}  // namespace millpond::test
