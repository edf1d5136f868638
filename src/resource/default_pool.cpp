#include <algorithm>
#include <list>
#include <map>
#include <mutex>
#include <utility>

#include <millpond/default_pool.hpp>

#include "driver/driver.hpp"

namespace millpond {
namespace {

struct device_defaults {
  std::optional<device_pool> base;
  /// The newest last.
  std::list<std::pair<const scoped_default_pool*, device_pool>> overrides;
};

// No pool is made or destroyed under the mutex, since either may run the error handler.
struct registry {
  std::mutex mutex;
  std::map<int, device_defaults> devices;
};

// Never destroyed, so that a global's destructor can still find its pool.
registry& the_registry() {
  static auto* const made = new registry;
  return *made;
}

}  // namespace

device_pool default_pool(device_id device) {
  driver::require_open();
  for (std::optional<device_pool> made;; made.emplace(device)) {
    const std::lock_guard lock{the_registry().mutex};
    device_defaults& defaults = the_registry().devices[device.value()];
    if (!defaults.overrides.empty()) return defaults.overrides.back().second;
    if (!defaults.base) defaults.base = made;
    if (defaults.base) return *defaults.base;
  }
}

std::optional<device_pool> set_default_pool(const device_pool& pool) {
  driver::require_open();
  const std::lock_guard lock{the_registry().mutex};
  return std::exchange(the_registry().devices[pool.device().value()].base, pool);
}

scoped_default_pool::scoped_default_pool(const device_pool& pool) : device_{pool.device()} {
  driver::require_open();
  const std::lock_guard lock{the_registry().mutex};
  the_registry().devices[device_.value()].overrides.emplace_back(this, pool);
}

scoped_default_pool::~scoped_default_pool() {
  if (driver::closed()) return;
  decltype(device_defaults::overrides) ended;
  const std::lock_guard lock{the_registry().mutex};
  auto& overrides = the_registry().devices.at(device_.value()).overrides;
  ended.splice(ended.end(), overrides, std::ranges::find_if(overrides, [this](const auto& each) {
                 return each.first == this;
               }));
}

}  // namespace millpond
