#pragma once

#include "machine.hpp"

namespace millpond::simulator {

/// Whether this is ordinary host memory, which the driver knows nothing of.
[[nodiscard]] bool is_pageable(machine& sim, std::uintptr_t address);

/// What moves the operation's bytes when it ends; empty for a `touch`. Addresses are resolved now,
/// and memory that is gone by then is left out. With `staged`, a pageable source is read now.
[[nodiscard]] effect plan_transfer(machine& sim, const operation& work, bool staged);

}  // namespace millpond::simulator
