#include <stdexcept>

#include <millpond/default_resource.hpp>
#include <millpond/detail/route.hpp>
#include <millpond/device_guard.hpp>

#include "driver/driver.hpp"
#include "support/block_map.hpp"
#include "support/faults.hpp"

namespace millpond {
namespace {

struct origin {
  detail::shared_resource resource;
  device_id device{0};
};

// Never destroyed: a global's destructor may still free.
block_map<origin>& origins() {
  static auto* const made = new block_map<origin>;
  return *made;
}

/// Stops a default that leads back here in a way that installing it couldn't see. Some depth is
/// legitimate: a spill callback under the default may itself allocate.
class nesting {
 public:
  nesting() {
    if (depth() == deepest) {
      throw std::logic_error{
          "the default resource calls itself: it allocates from default_resource. "
          "Use get_default_resource() as the upstream"};
    }
    ++depth();
  }
  nesting(const nesting&) = delete;
  nesting& operator=(const nesting&) = delete;
  ~nesting() { --depth(); }

 private:
  static constexpr int deepest = 8;

  static int& depth() noexcept {
    static constinit thread_local int value = 0;
    return value;
  }
};

void* allocate_block(detail::route way, std::size_t bytes, std::size_t alignment) {
  if (bytes == 0) return nullptr;
  const nesting level;
  const device_id device = device_of(way.stream().value_or(stream_ref::legacy()));
  const any_resource<> source = get_default_resource(device);
  const detail::shared_resource& resource = detail::unwrap(source);
  const device_guard guard{device};
  void* const pointer = way.allocate(*resource, bytes, alignment);
  try {
    if (pointer != nullptr) origins().add(pointer, {resource, device});
  } catch (...) {
    way.deallocate(*resource, pointer, bytes, alignment);
    throw;
  }
  return pointer;
}

void free_block(detail::route way, void* pointer, std::size_t bytes,
                std::size_t alignment) noexcept {
  if (pointer == nullptr || driver::closed()) return;
  try {
    std::optional<origin> found = origins().take(pointer);
    if (!found) {
      return report_fault(error_kind::invalid_free, pointer,
                          "the pointer is not a live block of default_resource");
    }
    const device_guard guard{found->device};
    // If this is the last handle, the resource dies under its own device too.
    const detail::shared_resource resource = std::move(found->resource);
    way.deallocate(*resource, pointer, bytes, alignment);
  } catch (...) {
    report_current_exception(pointer);
  }
}

}  // namespace

void* default_resource::do_allocate(stream_ref stream, std::size_t bytes, std::size_t alignment) {
  return allocate_block(detail::route{stream}, bytes, alignment);
}

void default_resource::do_deallocate(stream_ref stream, void* pointer, std::size_t bytes,
                                     std::size_t alignment) noexcept {
  free_block(detail::route{stream}, pointer, bytes, alignment);
}

void* default_resource::do_allocate_sync(std::size_t bytes, std::size_t alignment) {
  return allocate_block({}, bytes, alignment);
}

void default_resource::do_deallocate_sync(void* pointer, std::size_t bytes,
                                          std::size_t alignment) noexcept {
  free_block({}, pointer, bytes, alignment);
}

}  // namespace millpond
