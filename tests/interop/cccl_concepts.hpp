#pragma once

// Holds every resource against the concepts of the CCCL that is on the include path.

// On purpose the worst order: millpond first, and only then the macro that CCCL 3.0 and 3.1 need.
// clang-format off
#include "interop/resources.hpp"
#ifndef LIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE
#define LIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE
#endif
#include <cuda/memory_resource>
// clang-format on

namespace millpond::test {

using cuda::mr::device_accessible;
using cuda::mr::host_accessible;

#if CCCL_VERSION >= 3001000
template <class R>
inline constexpr bool is_cccl_synchronous = cuda::mr::synchronous_resource<R>;
template <class R>
inline constexpr bool is_cccl_ordered = cuda::mr::resource<R>;
template <class... Properties>
using cccl_synchronous_ref = cuda::mr::synchronous_resource_ref<Properties...>;
template <class... Properties>
using cccl_ref = cuda::mr::resource_ref<Properties...>;
#else
template <class R>
inline constexpr bool is_cccl_synchronous = cuda::mr::resource<R>;
template <class R>
inline constexpr bool is_cccl_ordered = cuda::mr::async_resource<R>;
template <class... Properties>
using cccl_synchronous_ref = cuda::mr::resource_ref<Properties...>;
template <class... Properties>
using cccl_ref = cuda::mr::async_resource_ref<Properties...>;
#endif

template <class R, memory_access Access, ordering Ordering>
struct meets_cccl : std::true_type {
  static constexpr bool on_device = Access != memory_access::host;
  static constexpr bool on_host = Access != memory_access::device;

  static_assert(is_cccl_synchronous<R>);
  static_assert(is_cccl_ordered<R> == (Ordering == ordering::stream));
  static_assert(cuda::has_property<R, device_accessible> == on_device);
  static_assert(cuda::has_property<R, host_accessible> == on_host);
  // From 3.2 on even a reference asks for this.
  static_assert(std::is_copy_constructible_v<R> && std::is_copy_assignable_v<R>);
#if CCCL_VERSION >= 3002000
  static_assert(R::default_queries::has_property(device_accessible{}) == on_device);
  static_assert(R::default_queries::has_property(host_accessible{}) == on_host);
#endif
};

static_assert(every_resource<meets_cccl>::value);

}  // namespace millpond::test
