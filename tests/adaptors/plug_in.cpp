// Linked twice, as two libraries that share nothing but millpond.

#include <cstddef>
#include <cstdint>

#include <millpond/default_resource.hpp>
#include <millpond/statistics_adaptor.hpp>

extern "C" {

[[gnu::visibility("default")]] void plug_in_install_counter() {
  millpond::set_default_resource(millpond::statistics_adaptor{millpond::get_default_resource()});
}

[[gnu::visibility("default")]] std::int64_t plug_in_count() {
  const millpond::any_resource<> installed = millpond::get_default_resource();
  const auto* const counting = installed.target<millpond::statistics_adaptor<>>();
  return counting != nullptr ? counting->get_allocations_counter().value : -1;
}

[[gnu::visibility("default")]] void* plug_in_allocate(std::size_t bytes) {
  return millpond::default_resource{}.allocate_sync(bytes);
}
}
