#pragma once

#include <optional>

#include <millpond/detail/export.hpp>
#include <millpond/device.hpp>
#include <millpond/device_pool.hpp>

namespace millpond {

/// The device's default pool, shared by every library in the process. Unless one was set, it is
/// made at the first call, with the settings of `MILLPOND_CONF`. Containers use it while no other
/// resource is installed: see `get_default_resource`.
[[nodiscard]] MILLPOND_EXPORT device_pool default_pool(device_id device = current_device());

/// Makes `pool` the default of its own device, and returns the default before, if there was one.
/// Blocks of the old pool must still be freed to the old pool.
MILLPOND_EXPORT std::optional<device_pool> set_default_pool(const device_pool& pool);

/// Overrides the default of the pool's device, for all threads, while it lives. Overrides may end
/// in any order and under any current device; the newest one that is left counts.
class MILLPOND_EXPORT scoped_default_pool {
 public:
  explicit scoped_default_pool(const device_pool& pool);
  scoped_default_pool(const scoped_default_pool&) = delete;
  scoped_default_pool& operator=(const scoped_default_pool&) = delete;
  ~scoped_default_pool();

 private:
  device_id device_;
};

}  // namespace millpond
