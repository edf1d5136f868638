#pragma once

#include <type_traits>

#include <millpond/buffer.hpp>

namespace millpond {

/// One value in device memory, such as a kernel's result. It follows the rules of `buffer`. One
/// that was moved from has no value: `value` and `set_value` throw `std::out_of_range`.
template <class T>
class scalar {
 public:
  using value_type = T;

  /// Uninitialised.
  explicit scalar(stream_ref stream) : element_{1, stream} {}
  scalar(stream_ref stream, const any_resource<>& resource) : element_{1, stream, resource} {}
  /// A value needs a stream after it. Without these, a 0 would be taken for the stream.
  explicit scalar(int) = delete;
  template <class Resource, std::enable_if_t<detail::is_resource<Resource>, int> = 0>
  scalar(int, const Resource&) = delete;

  scalar(const T& value, stream_ref stream) : scalar{stream} { set_value(value); }
  scalar(const T& value, stream_ref stream, const any_resource<>& resource)
      : scalar{stream, resource} {
    set_value(value);
  }

  /// A copy, ordered with the streams of both.
  scalar(const scalar& source, stream_ref stream) : element_{source.element_, stream} {}
  scalar(const scalar& source, stream_ref stream, const any_resource<>& resource)
      : element_{source.element_, stream, resource} {}

  /// Waits for the stream.
  [[nodiscard]] T value() const { return element_.element(0); }
  /// Queues the write. The value is taken at once.
  void set_value(const T& value) { element_.set_element(0, value); }

  [[nodiscard]] T* data() noexcept { return element_.data(); }
  [[nodiscard]] const T* data() const noexcept { return element_.data(); }

  [[nodiscard]] stream_ref stream() const noexcept { return element_.stream(); }
  [[nodiscard]] device_id device() const noexcept { return element_.device(); }
  [[nodiscard]] any_resource<> resource() const noexcept { return element_.resource(); }
  void set_stream(stream_ref stream) { element_.set_stream(stream); }

 private:
  buffer<T> element_;
};

}  // namespace millpond
