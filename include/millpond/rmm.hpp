#pragma once

// Optional: it needs RMM's headers, and a link to RMM.

#include <cstddef>
#include <exception>
#include <new>
#include <optional>

#include <rmm/error.hpp>

#include <millpond/any_resource.hpp>

namespace millpond {

/// Makes a lack of memory arrive as `rmm::out_of_memory`, the only type that RMM's
/// `failure_callback_resource_adaptor` and the spilling built on it catch.
///
/// The upstream's exception is nested in it, for `std::rethrow_if_nested`. RMM's own exceptions,
/// and those that are no `std::bad_alloc`, pass unchanged. Two are equal when their upstreams are.
template <memory_access Access = memory_access::device>
class rmm_adaptor : public resource_base<rmm_adaptor<Access>, Access> {
 public:
  /// Throws `std::invalid_argument` for an empty upstream.
  explicit rmm_adaptor(const any_resource<Access>& upstream)
      : upstream_{detail::wrap<Access>(detail::unwrap(upstream))} {}
  // A handle has no empty state, so a move is a copy.
  rmm_adaptor(const rmm_adaptor&) = default;
  rmm_adaptor& operator=(const rmm_adaptor&) = default;
  ~rmm_adaptor() = default;

  [[nodiscard]] any_resource<Access> get_upstream_resource() const noexcept { return upstream_; }
  [[nodiscard]] std::optional<device_id> device() const noexcept { return upstream_.device(); }

  friend bool operator==(const rmm_adaptor& a, const rmm_adaptor& b) noexcept {
    return a.upstream_ == b.upstream_;
  }

 private:
  friend class resource_access;

  template <class Allocate>
  static void* translating(Allocate attempt) {
    try {
      return attempt();
    } catch (const ::rmm::bad_alloc&) {
      throw;
    } catch (const std::bad_alloc& error) {
      std::throw_with_nested(::rmm::out_of_memory{error.what()});
    }
  }

  void* do_allocate(stream_ref stream, std::size_t bytes, std::size_t alignment) {
    return translating([&] { return upstream_.allocate(stream, bytes, alignment); });
  }
  void do_deallocate(stream_ref stream, void* pointer, std::size_t bytes,
                     std::size_t alignment) noexcept {
    upstream_.deallocate(stream, pointer, bytes, alignment);
  }
  void* do_allocate_sync(std::size_t bytes, std::size_t alignment) {
    return translating([&] { return upstream_.allocate_sync(bytes, alignment); });
  }
  void do_deallocate_sync(void* pointer, std::size_t bytes, std::size_t alignment) noexcept {
    upstream_.deallocate_sync(pointer, bytes, alignment);
  }

  any_resource<Access> upstream_;
};

template <class Upstream>
rmm_adaptor(Upstream) -> rmm_adaptor<detail::access_of<Upstream>>;

}  // namespace millpond
