#pragma once

#include <cstddef>
#include <limits>

namespace millpond {

inline constexpr std::size_t kib = std::size_t{1} << 10;
inline constexpr std::size_t mib = std::size_t{1} << 20;
inline constexpr std::size_t gib = std::size_t{1} << 30;
inline constexpr std::size_t unlimited = std::numeric_limits<std::size_t>::max();

/// `step` is a power of two, and the caller has made sure that the result fits.
constexpr std::size_t round_up(std::size_t value, std::size_t step) noexcept {
  return (value + step - 1) & ~(step - 1);
}

constexpr std::size_t round_down(std::size_t value, std::size_t step) noexcept {
  return value & ~(step - 1);
}

/// The difference, or 0 where it would be negative.
constexpr std::size_t surplus(std::size_t value, std::size_t less) noexcept {
  return value > less ? value - less : 0;
}

}  // namespace millpond
