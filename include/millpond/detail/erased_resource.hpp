#pragma once

#include <cstddef>
#include <optional>
#include <typeinfo>
#include <utility>

#include <millpond/detail/export.hpp>
#include <millpond/detail/resource_traits.hpp>

namespace millpond::detail {

/// A resource of any type. Alignments have been checked.
class MILLPOND_EXPORT erased_resource {
 public:
  erased_resource() = default;
  erased_resource(const erased_resource&) = delete;
  erased_resource& operator=(const erased_resource&) = delete;
  virtual ~erased_resource() = default;

  virtual void* allocate(stream_ref stream, std::size_t bytes, std::size_t alignment) = 0;
  virtual void deallocate(stream_ref stream, void* pointer, std::size_t bytes,
                          std::size_t alignment) noexcept = 0;
  virtual void* allocate_sync(std::size_t bytes, std::size_t alignment) = 0;
  virtual void deallocate_sync(void* pointer, std::size_t bytes,
                               std::size_t alignment) noexcept = 0;

  [[nodiscard]] virtual std::optional<device_id> device() const noexcept = 0;
  /// What the resource's own type says, which may be more than its handle's.
  [[nodiscard]] virtual memory_access access() const noexcept = 0;
  /// The resource, if it is of this type.
  [[nodiscard]] virtual void* target(const std::type_info& type) noexcept = 0;
  [[nodiscard]] virtual bool equals(erased_resource& other) noexcept = 0;
};

template <class Resource>
class erased final : public erased_resource {
 public:
  // NOLINTNEXTLINE(performance-unnecessary-value-param): some resources move.
  explicit erased(Resource resource) : resource_{std::move(resource)} {}

  void* allocate(stream_ref stream, std::size_t bytes, std::size_t alignment) override {
    if constexpr (is_valid<stream_first, Resource>) {
      return resource_.allocate(stream.get(), bytes, alignment);
    } else if constexpr (is_valid<stream_last, Resource>) {
      return resource_.allocate_async(bytes, alignment, stream.get());
    } else {
      return allocate_sync(bytes, alignment);
    }
  }

  void deallocate(stream_ref stream, void* pointer, std::size_t bytes,
                  std::size_t alignment) noexcept override {
    try {
      if constexpr (is_valid<stream_first, Resource>) {
        resource_.deallocate(stream.get(), pointer, bytes, alignment);
      } else if constexpr (is_valid<stream_last, Resource>) {
        resource_.deallocate_async(pointer, bytes, alignment, stream.get());
      } else if (pointer != nullptr && !is_shut_down()) {
        synchronize(stream);
        deallocate_sync(pointer, bytes, alignment);
      }
    } catch (...) {
      report_exception(pointer);
    }
  }

  void* allocate_sync(std::size_t bytes, std::size_t alignment) override {
    if constexpr (is_valid<named_sync, Resource>) {
      return resource_.allocate_sync(bytes, alignment);
    } else {
      return resource_.allocate(bytes, alignment);
    }
  }

  void deallocate_sync(void* pointer, std::size_t bytes, std::size_t alignment) noexcept override {
    try {
      if constexpr (is_valid<named_sync, Resource>) {
        resource_.deallocate_sync(pointer, bytes, alignment);
      } else {
        resource_.deallocate(pointer, bytes, alignment);
      }
    } catch (...) {
      report_exception(pointer);
    }
  }

  [[nodiscard]] std::optional<device_id> device() const noexcept override {
    if constexpr (is_valid<names_device, Resource>) {
      return resource_.device();
    } else {
      return std::nullopt;
    }
  }

  [[nodiscard]] memory_access access() const noexcept override { return access_of<Resource>; }

  [[nodiscard]] void* target(const std::type_info& type) noexcept override {
    return type == typeid(Resource) ? &resource_ : nullptr;
  }

  [[nodiscard]] bool equals(erased_resource& other) noexcept override {
    const auto* const same = static_cast<const Resource*>(other.target(typeid(Resource)));
    if constexpr (is_valid<equality, Resource>) {
      return same != nullptr && resource_ == *same;
    } else {
      return same == &resource_;
    }
  }

 private:
  Resource resource_;
};

}  // namespace millpond::detail
