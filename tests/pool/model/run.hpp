#pragma once

#include <cstdint>
#include <string>

#include <millpond/pool_options.hpp>

namespace millpond::test::model {

struct plan {
  pool_backend backend = pool_backend::automatic;
  int threads = 1;
  bool faults = false;
  /// For each thread.
  int steps = 0;
};

/// Runs the model on a new pool, and says what went wrong; empty if nothing did.
[[nodiscard]] std::string run(const plan& settings, std::uint64_t seed);

}  // namespace millpond::test::model
