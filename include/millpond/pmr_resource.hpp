#pragma once

#include <cstddef>
#include <memory_resource>
#include <optional>
#include <type_traits>

#include <millpond/detail/bound_resource.hpp>
#include <millpond/pinned_resource.hpp>

namespace millpond {

/// A `std::pmr::memory_resource` over a resource whose memory the host can reach. Over a
/// stream-ordered one it is bound to a stream, as `host_allocator` is. It must outlive the
/// containers that point to it. Two are equal when their resources and streams are.
template <class Resource = pinned_resource>
class pmr_resource final : public std::pmr::memory_resource {
 public:
  template <class R = Resource,
            std::enable_if_t<!detail::is_stream_ordered<R> && std::is_default_constructible_v<R>,
                             int> = 0>
  pmr_resource() : bound_{R{}, std::nullopt} {}

  template <class R = Resource, std::enable_if_t<!detail::is_stream_ordered<R>, int> = 0>
  explicit pmr_resource(const Resource& resource) : bound_{resource, std::nullopt} {}

  template <class R = Resource, std::enable_if_t<detail::is_stream_ordered<R>, int> = 0>
  pmr_resource(const Resource& resource, stream_ref stream) : bound_{resource, stream} {}

  [[nodiscard]] const Resource& resource() const noexcept { return bound_.resource(); }
  /// Empty over a synchronous resource.
  [[nodiscard]] std::optional<stream_ref> stream() const noexcept { return bound_.stream(); }

 private:
  void* do_allocate(std::size_t bytes, std::size_t alignment) override {
    return bound_.allocate(bytes, alignment);
  }
  void do_deallocate(void* pointer, std::size_t bytes, std::size_t alignment) override {
    bound_.deallocate(pointer, bytes, alignment);
  }
  [[nodiscard]] bool do_is_equal(const std::pmr::memory_resource& other) const noexcept override {
    const auto* const same = dynamic_cast<const pmr_resource*>(&other);
    return same != nullptr && bound_ == same->bound_;
  }

  detail::bound_resource<Resource> bound_;
};

}  // namespace millpond
