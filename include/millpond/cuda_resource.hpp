#pragma once

#include <cstddef>

#include <millpond/detail/export.hpp>
#include <millpond/device.hpp>
#include <millpond/errors.hpp>
#include <millpond/resource_base.hpp>

namespace millpond {

/// Device memory straight from `cuMemAlloc`, as `cudaMalloc` gives it. Every free waits for its
/// stream and for the device, so this suits an upstream or a debugging run, not a hot loop.
///
/// It keeps the promises on stream order, devices, alignment, lifetime and frees. It caches
/// nothing, and takes nothing back from pools before it throws `out_of_memory`. It ruins no
/// capture: a block freed on a capturing stream goes back at a later call, once the graph is gone.
/// A block freed anywhere else goes at once, even if a graph uses it.
class MILLPOND_EXPORT cuda_resource : public resource_base<cuda_resource> {
 public:
  cuda_resource() : cuda_resource{current_device()} {}
  /// Throws `no_device_error` where there is no GPU, or `std::invalid_argument`.
  explicit cuda_resource(device_id device);

  [[nodiscard]] device_id device() const noexcept { return device_; }

  friend bool operator==(const cuda_resource& a, const cuda_resource& b) noexcept {
    return a.device_ == b.device_;
  }

 private:
  friend class resource_access;
  void* do_allocate(stream_ref /*stream*/, std::size_t bytes, std::size_t alignment) {
    return do_allocate_sync(bytes, alignment);
  }
  void do_deallocate(stream_ref stream, void* pointer, std::size_t bytes,
                     std::size_t alignment) noexcept;
  void* do_allocate_sync(std::size_t bytes, std::size_t alignment);
  void do_deallocate_sync(void* pointer, std::size_t bytes, std::size_t alignment) noexcept;

  device_id device_;
};

}  // namespace millpond
