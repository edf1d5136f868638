#pragma once

#include <cstddef>
#include <memory>

#include <millpond/detail/adaptor_base.hpp>
#include <millpond/errors.hpp>

namespace millpond {
namespace detail {

class MILLPOND_EXPORT limit_core : public adaptor_core {
 public:
  using adaptor_core::adaptor_core;

  static std::shared_ptr<limit_core> make(const shared_resource& upstream, std::size_t limit);

  [[nodiscard]] virtual std::size_t limit() const noexcept = 0;
  [[nodiscard]] virtual std::size_t live_bytes() const noexcept = 0;
};

}  // namespace detail

/// Throws `out_of_memory`, with the reason `limit`, for a request that would take the requested
/// bytes of its live blocks past the limit. Copies share one budget, and any thread may use it.
///
/// A request counts from before the upstream is asked until the upstream has the block back, so the
/// upstream never has more out than the limit. For a cap on what a pool holds, see `pool_options`.
template <memory_access Access = memory_access::device>
class limit_adaptor
    : public detail::adaptor_base<limit_adaptor<Access>, detail::limit_core, Access> {
 public:
  /// Throws `std::invalid_argument` for an empty upstream.
  limit_adaptor(const any_resource<Access>& upstream, std::size_t limit)
      : limit_adaptor::adaptor_base{detail::limit_core::make(detail::unwrap(upstream), limit)} {}

  [[nodiscard]] std::size_t limit() const noexcept { return this->core()->limit(); }
  [[nodiscard]] std::size_t live_bytes() const noexcept { return this->core()->live_bytes(); }

  friend bool operator==(const limit_adaptor& a, const limit_adaptor& b) noexcept {
    return a.core() == b.core();
  }
};

template <class Upstream>
limit_adaptor(Upstream, std::size_t) -> limit_adaptor<detail::access_of<Upstream>>;

}  // namespace millpond
