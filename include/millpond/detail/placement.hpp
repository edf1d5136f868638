#pragma once

#include <cstddef>

#include <millpond/any_resource.hpp>
#include <millpond/detail/export.hpp>
#include <millpond/device.hpp>
#include <millpond/stream_ref.hpp>

namespace millpond::detail {

/// The alignment of a container's block.
template <class T>
inline constexpr std::size_t block_alignment = alignof(T) > default_alignment ? alignof(T)
                                                                              : default_alignment;

/// Where a container lives: its resource, its device and its stream. Every member works under any
/// current context, and leaves it as it was.
class MILLPOND_EXPORT placement {
 public:
  /// Over the default resource of the stream's device.
  explicit placement(stream_ref stream);
  /// Throws `std::invalid_argument` if the resource and an explicit stream name different devices.
  placement(stream_ref stream, shared_resource resource);
  // It has no empty state, so a move is a copy.
  placement(const placement&) = default;
  placement& operator=(const placement&) = default;
  ~placement() = default;

  [[nodiscard]] stream_ref stream() const noexcept { return stream_; }
  [[nodiscard]] device_id device() const noexcept { return device_; }
  [[nodiscard]] const shared_resource& resource() const noexcept { return resource_; }

  /// Null for no elements. Throws `std::length_error` for more than `PTRDIFF_MAX` bytes.
  [[nodiscard]] void* allocate(std::size_t count, std::size_t element_bytes,
                               std::size_t alignment) const;
  /// At exit and in a forked child it leaves the resource alone, which might call CUDA.
  void deallocate(void* pointer, std::size_t bytes, std::size_t alignment) const noexcept;

  /// Throws `std::invalid_argument` if the stream is a default handle that, to CUDA, means another
  /// stream right now.
  void require_unambiguous_stream() const;

  /// Whether either can free what the other allocated, in the same order.
  friend bool operator==(const placement& a, const placement& b) noexcept {
    return a.stream_ == b.stream_ && a.device_ == b.device_ &&
           (a.resource_ == b.resource_ || a.resource_->equals(*b.resource_));
  }

 private:
  stream_ref stream_;
  device_id device_;
  shared_resource resource_;
};

}  // namespace millpond::detail
