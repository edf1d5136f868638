// Random applications against the simulator's checker and a ledger of physical bytes.
// MILLPOND_MODEL_SEEDS sets how many seeds each test runs, and MILLPOND_MODEL_FIRST_SEED the first.

#include <gtest/gtest.h>

#include <cstdlib>
#include <ostream>
#include <string>

#include "pool/model/run.hpp"

namespace millpond {

void PrintTo(pool_backend backend, std::ostream* out) { *out << to_string(backend); }

}  // namespace millpond

namespace millpond::test {
namespace {

std::uint64_t from_environment(const char* name, std::uint64_t otherwise) {
  const char* const text = std::getenv(name);
  return text != nullptr ? std::stoull(text) : otherwise;
}

class pool_model : public testing::TestWithParam<pool_backend> {
 protected:
  static void run_seeds(int threads, bool faults) {
    const model::plan settings{GetParam(), threads, faults, 4000 / threads};
    const std::uint64_t first = from_environment("MILLPOND_MODEL_FIRST_SEED", 1);
    const std::uint64_t count = from_environment("MILLPOND_MODEL_SEEDS", 20);
    for (std::uint64_t seed = first; seed < first + count; ++seed) {
      ASSERT_EQ(model::run(settings, seed), "") << "MILLPOND_MODEL_FIRST_SEED=" << seed;
    }
  }
};

TEST_P(pool_model, keeps_its_promises_to_one_thread) { run_seeds(1, false); }

TEST_P(pool_model, keeps_its_promises_to_four_threads) { run_seeds(4, false); }

TEST_P(pool_model, survives_driver_faults_on_one_thread) { run_seeds(1, true); }

TEST_P(pool_model, survives_driver_faults_on_four_threads) { run_seeds(4, true); }

INSTANTIATE_TEST_SUITE_P(, pool_model,
                         testing::Values(pool_backend::virtual_memory, pool_backend::chunks),
                         testing::PrintToStringParamName{});

}  // namespace
}  // namespace millpond::test
