#pragma once

#include <algorithm>
#include <cstdint>

namespace millpond {

/// A count of bytes or of allocations. Sums wrap at 2^63.
struct counter {
  /// Added less taken away. It may be negative.
  std::int64_t value = 0;
  /// The highest that `value` has been.
  std::int64_t peak = 0;
  /// All that was added.
  std::int64_t total = 0;

  constexpr counter& operator+=(std::int64_t amount) noexcept {
    add_counters_from_tracked_sub_block({amount, amount, amount});
    return *this;
  }

  constexpr counter& operator-=(std::int64_t amount) noexcept {
    value = static_cast<std::int64_t>(bits(value) - bits(amount));
    return *this;
  }

  /// Adds what `inner` counted while this counter stood still.
  constexpr void add_counters_from_tracked_sub_block(const counter& inner) noexcept {
    peak = std::max(peak, sum(value, inner.peak));
    value = sum(value, inner.value);
    total = sum(total, inner.total);
  }

  friend constexpr bool operator==(const counter& a, const counter& b) noexcept {
    return a.value == b.value && a.peak == b.peak && a.total == b.total;
  }
  friend constexpr bool operator!=(const counter& a, const counter& b) noexcept {
    return !(a == b);
  }

 private:
  static constexpr std::uint64_t bits(std::int64_t number) noexcept {
    return static_cast<std::uint64_t>(number);
  }
  static constexpr std::int64_t sum(std::int64_t a, std::int64_t b) noexcept {
    return static_cast<std::int64_t>(bits(a) + bits(b));
  }
};

}  // namespace millpond
