#pragma once

#include <atomic>

namespace millpond {

/// A value that is written under a lock and read, as a hint, without it. It compiles to plain
/// loads and stores.
template <class T>
class relaxed {
 public:
  constexpr relaxed(T value = T{}) noexcept : value_{value} {}  // NOLINT(*-explicit-*)

  operator T() const noexcept {
    return value_.load(std::memory_order_relaxed);
  }  // NOLINT(*-explicit-*)

  relaxed& operator=(T value) noexcept {
    value_.store(value, std::memory_order_relaxed);
    return *this;
  }
  void operator+=(T value) noexcept { *this = static_cast<T>(*this + value); }
  void operator-=(T value) noexcept { *this = static_cast<T>(*this - value); }

 private:
  std::atomic<T> value_;
};

}  // namespace millpond
