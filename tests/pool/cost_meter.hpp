#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string_view>

namespace millpond::test {

using costs = std::map<std::string_view, std::uint64_t>;

inline constexpr std::string_view heap_allocations = "heap allocations";

/// Counts the driver calls that `body` makes, by name, and its calls of `operator new` apart from
/// the simulator's. A program that links this has its `operator new` replaced.
[[nodiscard]] costs measure(const std::function<void()>& body);

}  // namespace millpond::test
