#include <millpond/default_pool.hpp>
#include <millpond/default_resource.hpp>
#include <millpond/detail/framework.hpp>
#include <millpond/pinned_pool.hpp>

#include "resource.hpp"

namespace millpond::python {
namespace {

const device_pool& to_device_pool(nb::handle pool) {
  const device_pool* const found = target_of<device_pool>(to_resource(pool).held());
  if (found == nullptr) refuse_type(pool, "a millpond.DevicePool is needed");
  return *found;
}

void bind_default_pools(nb::module_& module) {
  module.def(
      "default_pool",
      [](nb::handle device) {
        return to_object(erase([target = to_device(device)] { return default_pool(target); }));
      },
      "device"_a = nb::none(), "The device's pool, shared by every library in the process.");
  module.def("_default_pools", [] {
    nb::list pools;
    for (const device_pool& pool : without_gil(detail::existing_default_pools)) {
      pools.append(to_object(erase([&] { return pool; })));
    }
    return pools;
  });
  module.def(
      "default_pinned_pool", [] { return to_object(erase(default_pinned_pool)); },
      "The process's pool of pinned memory.");
  module.def(
      "set_default_pool",
      [](nb::handle pool) -> nb::object {
        const device_pool& chosen = to_device_pool(pool);
        const shared_resource before = without_gil([&]() -> shared_resource {
          const std::optional<device_pool> old = set_default_pool(chosen);
          return old ? detail::unwrap(any_resource<>{*old}) : nullptr;
        });
        return before ? to_object(before) : nb::none();
      },
      "pool"_a, "Makes `pool` the default of its device, and returns the one before, if any.");
  module.def(
      "_override_pool",
      [](nb::handle pool) {
        const device_pool& chosen = to_device_pool(pool);
        return scope{[&] { return std::make_shared<scoped_default_pool>(chosen); }};
      },
      "pool"_a);
}

}  // namespace

void bind_defaults(nb::module_& module) {
  bind_default_pools(module);
  module.def(
      "get_default_resource",
      [](nb::handle device) {
        const device_id target = to_device(device);
        return to_object(detail::unwrap(without_gil([&] { return get_default_resource(target); })));
      },
      "device"_a = nb::none(), "The resource installed for the device, or else its default pool.");
  module.def(
      "set_default_resource",
      [](nb::handle chosen, nb::handle device) {
        const any_resource<> kept = escape(chosen);
        const std::optional<device_id> target = to_optional_device(device);
        return to_object(
            detail::unwrap(without_gil([&] { return set_default_resource(kept, target); })));
      },
      "resource"_a, "device"_a = nb::none(),
      "Installs the resource for all threads and libraries, and returns the one that it replaces.");
  module.def(
      "reset_default_resource",
      [](nb::handle device) {
        without_gil([target = to_device(device)] { reset_default_resource(target); });
      },
      "device"_a = nb::none(), "Undoes set_default_resource.");
  module.def(
      "_override_resource",
      [](nb::handle chosen, nb::handle device) {
        const any_resource<> kept = escape(chosen);
        const std::optional<device_id> target = to_optional_device(device);
        return scope{[&] { return std::make_shared<scoped_default_resource>(kept, target); }};
      },
      "resource"_a, "device"_a.none());
}

}  // namespace millpond::python
