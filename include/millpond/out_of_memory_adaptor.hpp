#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <new>
#include <optional>
#include <utility>

#include <millpond/detail/adaptor_base.hpp>

namespace millpond {

/// A request that the upstream refused.
struct failed_request {
  std::size_t bytes;
  std::size_t alignment;
  /// Empty for a synchronous request.
  std::optional<stream_ref> stream;
  /// How often this request has failed; 1 the first time.
  std::size_t failures;
  /// What the upstream threw. It lives until the callback returns.
  const std::bad_alloc& error;
};

/// Returns true to have the request tried again.
using out_of_memory_callback = std::function<bool(const failed_request&)>;

namespace detail {

MILLPOND_EXPORT std::shared_ptr<adaptor_core> make_retrier(const shared_resource& upstream,
                                                           out_of_memory_callback callback);

}  // namespace detail

/// Calls a callback, which may spill or free memory, each time the upstream throws any kind of
/// `std::bad_alloc`. Once it returns false, the caller gets the upstream's exception. Other errors,
/// `cuda_error` among them, pass straight through.
///
/// The callback runs on the failing thread under no lock, so on several threads at once. It may use
/// this adaptor; a request of its own that fails there throws at once. What it throws reaches the
/// caller. Two adaptors are equal when their upstreams are.
template <memory_access Access = memory_access::device>
class out_of_memory_adaptor
    : public detail::adaptor_base<out_of_memory_adaptor<Access>, detail::adaptor_core, Access> {
 public:
  /// Throws `std::invalid_argument` for an empty upstream or callback.
  out_of_memory_adaptor(const any_resource<Access>& upstream, out_of_memory_callback callback)
      : out_of_memory_adaptor::adaptor_base{
            detail::make_retrier(detail::unwrap(upstream), std::move(callback))} {}

  friend bool operator==(const out_of_memory_adaptor& a, const out_of_memory_adaptor& b) noexcept {
    return a.get_upstream_resource() == b.get_upstream_resource();
  }
};

template <class Upstream>
out_of_memory_adaptor(Upstream, out_of_memory_callback)
    -> out_of_memory_adaptor<detail::access_of<Upstream>>;

}  // namespace millpond
