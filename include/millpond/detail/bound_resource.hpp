#pragma once

#include <cstddef>
#include <optional>

#include <millpond/detail/resource_traits.hpp>
#include <millpond/device_guard.hpp>

namespace millpond::detail {

template <class Resource>
inline constexpr bool is_stream_ordered = is_valid<stream_first, Resource>;

/// A host-accessible resource under the standard library's rules: the CPU may use a block at once,
/// zero bytes has an address, and a free names no stream.
template <class Resource>
class bound_resource {
  static_assert(is_valid<says_host_accessible, Resource> && is_valid<named_sync, Resource>,
                "this needs a millpond resource whose memory the host can reach; put another "
                "maker's in an any_resource<memory_access::host>");

 public:
  bound_resource(const Resource& resource, std::optional<stream_ref> stream)
      : resource_{resource}, stream_{stream} {
    if (stream == stream_ref::legacy() || stream == stream_ref::per_thread()) {
      device_ = current_device();
    }
  }
  // A container still uses an allocator that it has moved from.
  bound_resource(const bound_resource&) = default;
  bound_resource& operator=(const bound_resource&) = default;
  ~bound_resource() = default;

  void* allocate(std::size_t bytes, std::size_t alignment) {
    return resource_.allocate_sync(bytes != 0 ? bytes : 1, alignment);
  }

  void deallocate(void* pointer, std::size_t bytes, std::size_t alignment) noexcept {
    if constexpr (is_stream_ordered<Resource>) {
      try {
        std::optional<device_guard> guard;
        if (device_ && !is_shut_down() && *device_ != current_device()) guard.emplace(*device_);
        resource_.deallocate(*stream_, pointer, bytes != 0 ? bytes : 1, alignment);
      } catch (...) {
        report_exception(pointer);
      }
    } else {
      resource_.deallocate_sync(pointer, bytes != 0 ? bytes : 1, alignment);
    }
  }

  [[nodiscard]] const Resource& resource() const noexcept { return resource_; }
  [[nodiscard]] std::optional<stream_ref> stream() const noexcept { return stream_; }

  friend bool operator==(const bound_resource& a, const bound_resource& b) noexcept {
    return a.resource_ == b.resource_ && a.stream_ == b.stream_ && a.device_ == b.device_;
  }

 private:
  Resource resource_;
  /// Set exactly for a stream-ordered resource.
  std::optional<stream_ref> stream_;
  /// Whose stream a default-stream handle means.
  std::optional<device_id> device_;
};

}  // namespace millpond::detail
