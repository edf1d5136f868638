#pragma once

#include <type_traits>

#include <millpond/thrust_allocator.hpp>

// As in stream_ref.hpp, a template argument keeps apart the two meanings of a null stream.
#ifdef CUDA_API_PER_THREAD_DEFAULT_STREAM
#define MILLPOND_DETAIL_PER_THREAD true
#else
#define MILLPOND_DETAIL_PER_THREAD false
#endif

namespace millpond::detail {

/// What the last argument of a `device_vector`'s constructor converts to: a stream,
/// `{stream, resource}` or a `thrust_allocator`.
template <class T>
class vector_allocator : public thrust_allocator<T> {
 public:
  // NOLINTBEGIN(google-explicit-constructor)
  vector_allocator(stream_ref stream = {}) : thrust_allocator<T>{stream} {}
  vector_allocator(stream_ref stream, const any_resource<>& resource)
      : thrust_allocator<T>{stream, resource} {}
  template <class Stream, bool PerThread = MILLPOND_DETAIL_PER_THREAD,
            std::enable_if_t<std::is_convertible_v<const Stream&, stream_ref>, int> = 0>
  vector_allocator(const Stream& stream) : thrust_allocator<T>{stream_ref{stream}} {}
  template <class U>
  vector_allocator(const thrust_allocator<U>& other) noexcept : thrust_allocator<T>{other} {}
  // NOLINTEND(google-explicit-constructor)

  /// The block is ready for any stream, since Thrust's own code fills it on the default one when it
  /// reaches the vector through a reference to its base.
  [[nodiscard]] thrust::device_ptr<T> allocate(std::size_t count) const {
    const thrust::device_ptr<T> block = thrust_allocator<T>::allocate(count);
    try {
      placement_of(*this).synchronize_unless_capturing();
    } catch (...) {
      this->deallocate(block, count);
      throw;
    }
    return block;
  }
};

}  // namespace millpond::detail

#undef MILLPOND_DETAIL_PER_THREAD
