#pragma once

#include <cstddef>

#include <millpond/detail/export.hpp>
#include <millpond/stream_ref.hpp>

namespace millpond {

/// Every block is aligned to this at least.
inline constexpr std::size_t default_alignment = 256;

/// Who may read and write a resource's memory.
enum class memory_access { device, host, host_and_device };

namespace detail {

[[noreturn]] MILLPOND_EXPORT void throw_bad_alignment(std::size_t alignment);

inline void check_alignment(std::size_t alignment) {
  if (alignment == 0 || (alignment & (alignment - 1)) != 0) throw_bad_alignment(alignment);
}

}  // namespace detail

/// Gives `Derived` both spellings of CCCL's stream-ordered resource interface. `Derived` is
/// copyable, has `==`, and implements
///
///     void* do_allocate(stream_ref, std::size_t bytes, std::size_t alignment);
///     void do_deallocate(stream_ref, void*, std::size_t bytes, std::size_t alignment) noexcept;
///     void* do_allocate_sync(std::size_t bytes, std::size_t alignment);
///
/// An alignment that is not a power of two throws `std::invalid_argument` before it gets there.
template <class Derived, memory_access Access = memory_access::device>
class resource_base {
 public:
  static constexpr std::size_t DEFAULT_ALIGNMENT = default_alignment;
  static constexpr bool DEVICE_ACCESSIBLE = Access != memory_access::host;
  static constexpr bool HOST_ACCESSIBLE = Access != memory_access::device;

  /// Memory for work queued on `stream` from now on.
  [[nodiscard]] void* allocate(stream_ref stream, std::size_t bytes,
                               std::size_t alignment = default_alignment) {
    detail::check_alignment(alignment);
    return self().do_allocate(stream, bytes, alignment);
  }

  /// Frees the block after the work queued on `stream` so far.
  void deallocate(stream_ref stream, void* pointer, std::size_t bytes,
                  std::size_t alignment = default_alignment) noexcept {
    self().do_deallocate(stream, pointer, bytes, alignment);
  }

  /// Memory that any stream may use at once.
  [[nodiscard]] void* allocate_sync(std::size_t bytes, std::size_t alignment = default_alignment) {
    detail::check_alignment(alignment);
    return self().do_allocate_sync(bytes, alignment);
  }

  /// A free on the legacy stream.
  void deallocate_sync(void* pointer, std::size_t bytes,
                       std::size_t alignment = default_alignment) noexcept {
    deallocate(stream_ref::legacy(), pointer, bytes, alignment);
  }

  // The same four as CCCL 3.0 and NanoVDB spell them. Note that `allocate(0, n)` is the
  // synchronous call for zero bytes: the default stream is `stream_ref{}`.
  [[nodiscard]] void* allocate(std::size_t bytes, std::size_t alignment = default_alignment) {
    return allocate_sync(bytes, alignment);
  }
  void deallocate(void* pointer, std::size_t bytes,
                  std::size_t alignment = default_alignment) noexcept {
    deallocate_sync(pointer, bytes, alignment);
  }
  [[nodiscard]] void* allocate_async(std::size_t bytes, std::size_t alignment, stream_ref stream) {
    return allocate(stream, bytes, alignment);
  }
  void deallocate_async(void* pointer, std::size_t bytes, std::size_t alignment,
                        stream_ref stream) noexcept {
    deallocate(stream, pointer, bytes, alignment);
  }

  friend bool operator!=(const Derived& a, const Derived& b) noexcept { return !(a == b); }

 private:
  Derived& self() noexcept { return static_cast<Derived&>(*this); }
};

}  // namespace millpond
