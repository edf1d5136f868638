#pragma once

#include <cstddef>
#include <optional>

#include <millpond/any_resource.hpp>
#include <millpond/detail/export.hpp>
#include <millpond/device.hpp>
#include <millpond/errors.hpp>

namespace millpond {

/// What containers use unless they are given a resource: the one that is installed for the device,
/// or `default_pool(device)` while none is. It is the same for every thread and library.
[[nodiscard]] MILLPOND_EXPORT any_resource<> get_default_resource(
    device_id device = current_device());

/// Installs `resource` for `device`, which is by default the resource's own, or else the current
/// one. Returns the one that it replaces, or the default pool. An override still wins while it
/// lives.
///
/// Throws `std::invalid_argument` for an empty resource, an unknown device, a resource of another
/// device, and `default_resource` or an adaptor over it.
MILLPOND_EXPORT any_resource<> set_default_resource(const any_resource<>& resource,
                                                    std::optional<device_id> device = {});

/// Undoes `set_default_resource`.
MILLPOND_EXPORT void reset_default_resource(device_id device = current_device());

/// Installs a resource as `set_default_resource` does, for all threads, while it lives. Overrides
/// may end in any order and under any current device; the newest one that is left counts.
class MILLPOND_EXPORT scoped_default_resource {
 public:
  explicit scoped_default_resource(const any_resource<>& resource,
                                   std::optional<device_id> device = {});
  scoped_default_resource(const scoped_default_resource&) = delete;
  scoped_default_resource& operator=(const scoped_default_resource&) = delete;
  ~scoped_default_resource();

 private:
  device_id device_;
};

/// Allocates from the default resource of the stream's device, with that device current. The
/// synchronous pair and the default-stream handles mean the current device. Zero bytes gives null.
///
/// A block goes back to the resource that made it, and keeps that one alive, whatever is current
/// or the default by then. All instances are equal. A default that leads back here makes
/// `allocate` throw `std::logic_error`.
class MILLPOND_EXPORT default_resource : public resource_base<default_resource> {
 public:
  /// Empty, since each block has its own.
  [[nodiscard]] std::optional<device_id> device() const noexcept;

  friend bool operator==(const default_resource& /*a*/, const default_resource& /*b*/) noexcept {
    return true;
  }

 private:
  friend class resource_access;
  static void* do_allocate(stream_ref stream, std::size_t bytes, std::size_t alignment);
  static void do_deallocate(stream_ref stream, void* pointer, std::size_t bytes,
                            std::size_t alignment) noexcept;
  static void* do_allocate_sync(std::size_t bytes, std::size_t alignment);
  static void do_deallocate_sync(void* pointer, std::size_t bytes, std::size_t alignment) noexcept;
};

}  // namespace millpond
