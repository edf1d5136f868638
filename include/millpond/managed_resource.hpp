#pragma once

#include <cstddef>

#include <millpond/detail/export.hpp>
#include <millpond/device.hpp>
#include <millpond/errors.hpp>
#include <millpond/resource_base.hpp>

namespace millpond {

/// Managed memory from `cuMemAllocManaged`: the CPU and every device can use it, and it may be
/// larger than the device. Its device is the one whose default streams it means and waits for.
///
/// It keeps the same promises as `cuda_resource`, and its frees wait in the same way.
class MILLPOND_EXPORT managed_resource
    : public resource_base<managed_resource, memory_access::host_and_device> {
 public:
  managed_resource() : managed_resource{current_device()} {}
  /// Throws `no_device_error` where there is no GPU, and `std::invalid_argument` for an unknown
  /// device or one without managed memory.
  explicit managed_resource(device_id device);

  [[nodiscard]] device_id device() const noexcept { return device_; }

  friend bool operator==(const managed_resource& a, const managed_resource& b) noexcept {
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
