#include "conformance/fixture.hpp"

namespace millpond::test {

// The second macro pastes its argument, so this one expands it first.
#define MILLPOND_INSTANTIATE(driver) \
  INSTANTIATE_TEST_SUITE_P(driver, conformance, testing::ValuesIn(subjects()))

MILLPOND_INSTANTIATE(MILLPOND_SUITE);

}  // namespace millpond::test
