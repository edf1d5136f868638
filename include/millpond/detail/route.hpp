#pragma once

#include <cstddef>
#include <optional>

#include <millpond/detail/erased_resource.hpp>

namespace millpond::detail {

/// Which pair of a resource a call goes to: the stream-ordered one, with its stream, or by default
/// the synchronous one. It is one word, since passing a `std::optional` stalls the processor.
class route {
 public:
  route() = default;
  explicit route(stream_ref ordered_on) noexcept : handle_{ordered_on.get()} {}

  [[nodiscard]] std::optional<stream_ref> stream() const noexcept {
    if (handle_ == nullptr) return std::nullopt;
    return stream_ref{handle_};
  }

  void* allocate(erased_resource& from, std::size_t bytes, std::size_t alignment) const {
    return handle_ != nullptr ? from.allocate(handle_, bytes, alignment)
                              : from.allocate_sync(bytes, alignment);
  }

  void deallocate(erased_resource& to, void* pointer, std::size_t bytes,
                  std::size_t alignment) const noexcept {
    handle_ != nullptr ? to.deallocate(handle_, pointer, bytes, alignment)
                       : to.deallocate_sync(pointer, bytes, alignment);
  }

 private:
  stream_handle handle_ = nullptr;
};

}  // namespace millpond::detail
