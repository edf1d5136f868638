#pragma once

#include <cstdint>

#include "pool/model/world.hpp"

namespace millpond::test::model {

/// Takes the plan's steps at random on the calling thread, as a correct application might, then
/// frees its blocks and destroys its graphs. Throws where the pool breaks a promise.
void work(world& shared, std::uint64_t seed);

}  // namespace millpond::test::model
