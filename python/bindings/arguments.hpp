#pragma once

// Sizes, devices and addresses as Python gives and takes them. All of these need the GIL.

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include <millpond/device.hpp>

#include "parts.hpp"

namespace millpond::python {

/// An integer from 0 to 2^64 - 1. `what` names it in the error.
std::size_t to_unsigned(nb::handle number, const char* what);

/// An integer or a string. A percentage is of the device's memory, or with no device the host's.
std::size_t to_size(nb::handle size, std::optional<device_id> device);
/// The same, and empty for `None`.
std::optional<std::size_t> to_optional_size(nb::handle size, std::optional<device_id> device);

/// An ordinal or a framework's device object; empty for `None`.
std::optional<device_id> to_optional_device(nb::handle device);
/// The same, but `None` is the current device.
device_id to_device(nb::handle device);

void require_callable(nb::handle function, const char* what);

[[noreturn]] void refuse_type(nb::handle given, const std::string& expected);

inline void* to_pointer(nb::handle address) {
  return reinterpret_cast<void*>(to_unsigned(address, "a pointer"));
}

inline std::uintptr_t address_of(const void* pointer) noexcept {
  return reinterpret_cast<std::uintptr_t>(pointer);
}

inline std::optional<int> ordinal_of(std::optional<device_id> device) noexcept {
  return device ? std::optional{device->value()} : std::nullopt;
}

/// Text that may quote bytes from anywhere, and so need not be UTF-8.
nb::object to_text(const std::string& text);

}  // namespace millpond::python
