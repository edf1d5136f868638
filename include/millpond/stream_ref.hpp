#pragma once

#include <cstdint>
#include <type_traits>
#include <utility>

struct CUstream_st;

// The value is a template argument below, so that source files built with different
// default-stream flags instantiate different functions and the linker can't merge them.
#ifdef CUDA_API_PER_THREAD_DEFAULT_STREAM
#define MILLPOND_DETAIL_NULL_STREAM 2
#else
#define MILLPOND_DETAIL_NULL_STREAM 1
#endif

namespace millpond {

/// `cudaStream_t` and `CUstream`, without their headers.
using stream_handle = CUstream_st*;

namespace detail {

inline constexpr std::uintptr_t legacy_handle = 1;
inline constexpr std::uintptr_t per_thread_handle = 2;

inline stream_handle special_handle(std::uintptr_t value) noexcept {
  return reinterpret_cast<stream_handle>(value);  // NOLINT(performance-no-int-to-ptr)
}

template <class Stream>
auto handle_of(const Stream& stream, int /*preferred*/) noexcept
    -> std::enable_if_t<std::is_same_v<decltype(stream.get()), stream_handle>, stream_handle> {
  return stream.get();
}

template <class Stream>
auto handle_of(const Stream& stream, long /*fall_back*/) noexcept
    -> std::enable_if_t<std::is_class_v<Stream> && std::is_convertible_v<Stream, stream_handle>,
                        stream_handle> {
  return stream;
}

}  // namespace detail

/// A stream that someone else owns. Converts from `cudaStream_t`, `cuda::stream_ref`,
/// `rmm::cuda_stream_view` and `millpond::stream`.
///
/// A null handle means what it means in the source file that converts it: the legacy stream, or
/// the per-thread stream under `--default-stream per-thread`.
class stream_ref {
 public:
  template <std::uintptr_t Null = MILLPOND_DETAIL_NULL_STREAM>
  stream_ref(stream_handle handle = nullptr) noexcept  // NOLINT(google-explicit-constructor)
      : handle_{handle != nullptr ? handle : detail::special_handle(Null)} {}

  template <class Stream, std::uintptr_t Null = MILLPOND_DETAIL_NULL_STREAM,
            class = decltype(detail::handle_of(std::declval<const Stream&>(), 0))>
  stream_ref(const Stream& stream) noexcept  // NOLINT(google-explicit-constructor)
      : handle_{detail::handle_of(stream, 0)} {
    if (handle_ == nullptr) handle_ = detail::special_handle(Null);
  }

  [[nodiscard]] static stream_ref legacy() noexcept {
    return detail::special_handle(detail::legacy_handle);
  }
  [[nodiscard]] static stream_ref per_thread() noexcept {
    return detail::special_handle(detail::per_thread_handle);
  }

  /// Never null.
  [[nodiscard]] stream_handle get() const noexcept { return handle_; }

  friend bool operator==(stream_ref a, stream_ref b) noexcept { return a.handle_ == b.handle_; }
  friend bool operator!=(stream_ref a, stream_ref b) noexcept { return !(a == b); }

 private:
  stream_handle handle_;
};

}  // namespace millpond

#undef MILLPOND_DETAIL_NULL_STREAM
