#pragma once

#include <new>

#include "parts.hpp"

namespace millpond::python {

/// An `OutOfMemoryError` where the error has figures, and else a `MemoryError`.
nb::object to_memory_error(const std::bad_alloc& error);

}  // namespace millpond::python
