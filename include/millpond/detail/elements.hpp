#pragma once

#include <thrust/for_each.h>
#include <thrust/host_vector.h>
#include <thrust/iterator/iterator_traits.h>
#include <thrust/system/cuda/execution_policy.h>
#include <thrust/type_traits/is_contiguous_iterator.h>
#include <thrust/uninitialized_copy.h>
#include <thrust/uninitialized_fill.h>

#include <algorithm>
#include <cstddef>
#include <memory>
#include <new>
#include <type_traits>

#include <millpond/detail/placement.hpp>
#include <millpond/device_guard.hpp>

// Constructs and destroys elements in device memory, on a placement's stream and without a wait.
// Where bytes will do, no kernel is launched.
namespace millpond::detail {

template <class Iterator>
inline constexpr bool is_device_iterator =
    std::is_convertible_v<typename thrust::iterator_system<Iterator>::type,
                          thrust::device_system_tag>;

template <class Iterator, class T>
inline constexpr bool is_array_of = thrust::is_contiguous_iterator<Iterator>::value&&
    std::is_same_v<typename std::iterator_traits<Iterator>::value_type, T>;

/// Calls `algorithm(policy)`.
template <class Algorithm>
void launch(const placement& place, const Algorithm& algorithm) {
  place.require_usable_stream();
  const stream_guard guard{place.device(), place.stream()};
  algorithm(thrust::cuda::par_nosync.on(place.stream().get()));
  // Each shared library may have a runtime of its own.
  [[maybe_unused]] static const bool watched = watch_runtime_exit();
}

struct construct_element {
  template <class T>
  __device__ void operator()(T& element) const {
    ::new (const_cast<char*>(&reinterpret_cast<const char&>(element))) T();
  }
};

struct destroy_element {
  template <class T>
  __device__ void operator()(T& element) const {
    element.~T();
  }
};

template <class T>
void fill_elements(const placement& place, T* target, std::size_t count, const T& value) {
  if (count == 0) return;
  if constexpr (std::is_trivially_copyable_v<T>) {
    const auto* const bytes = reinterpret_cast<const unsigned char*>(std::addressof(value));
    if (std::equal(bytes + 1, bytes + sizeof(T), bytes)) {
      place.fill(target, bytes[0], count * sizeof(T));
      return;
    }
  }
  launch(place, [&](auto policy) { thrust::uninitialized_fill_n(policy, target, count, value); });
}

template <class T>
void value_initialize_elements(const placement& place, T* target, std::size_t count) {
  if constexpr (std::is_arithmetic_v<T> || std::is_enum_v<T> || std::is_pointer_v<T>) {
    place.fill(target, 0, count * sizeof(T));
  } else if (count != 0) {
    launch(place,
           [&](auto policy) { thrust::for_each_n(policy, target, count, construct_element{}); });
  }
}

/// The source is in device memory, or computed there.
template <class T, class Iterator>
void copy_elements(const placement& place, T* target, Iterator source, std::size_t count) {
  if (count == 0) return;
  if constexpr (std::is_trivially_copyable_v<T> && is_array_of<Iterator, T>) {
    place.copy(target, thrust::raw_pointer_cast(&*source), count * sizeof(T));
  } else {
    launch(place,
           [&](auto policy) { thrust::uninitialized_copy_n(policy, source, count, target); });
  }
}

template <class T>
void destroy_elements(const placement& place, T* first, std::size_t count) {
  if constexpr (!std::is_trivially_destructible_v<T>) {
    if (count == 0) return;
    launch(place,
           [&](auto policy) { thrust::for_each_n(policy, first, count, destroy_element{}); });
  }
}

/// Room for elements, which it neither constructs nor destroys.
template <class T>
class scratch_block {
 public:
  scratch_block(const placement& place, std::size_t count)
      : place_{place},
        count_{count},
        data_{static_cast<T*>(place.allocate(count, sizeof(T), block_alignment<T>))} {}
  scratch_block(const scratch_block&) = delete;
  scratch_block& operator=(const scratch_block&) = delete;
  ~scratch_block() { place_.deallocate(data_, count_ * sizeof(T), block_alignment<T>); }

  [[nodiscard]] T* get() const noexcept { return data_; }

 private:
  placement place_;
  std::size_t count_;
  T* data_;
};

}  // namespace millpond::detail
