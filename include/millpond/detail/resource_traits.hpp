#pragma once

#include <cstddef>
#include <optional>
#include <type_traits>
#include <utility>

#include <millpond/device.hpp>
#include <millpond/resource_base.hpp>

// What a resource of any maker offers, in either of CCCL's spellings.
namespace millpond::detail {

template <template <class> class Expression, class T, class = void>
inline constexpr bool is_valid = false;
template <template <class> class Expression, class T>
inline constexpr bool is_valid<Expression, T, std::void_t<Expression<T>>> = true;

template <class Result>
using if_pointer = std::enable_if_t<std::is_same_v<Result, void*>>;

template <class R>
using stream_first = if_pointer<decltype(std::declval<R&>().allocate(
    std::declval<stream_handle>(), std::size_t{1}, std::size_t{1}))>;
template <class R>
using stream_last = if_pointer<decltype(std::declval<R&>().allocate_async(
    std::size_t{1}, std::size_t{1}, std::declval<stream_handle>()))>;
template <class R>
using named_sync =
    if_pointer<decltype(std::declval<R&>().allocate_sync(std::size_t{1}, std::size_t{1}))>;
template <class R>
using plain_sync =
    if_pointer<decltype(std::declval<R&>().allocate(std::size_t{1}, std::size_t{1}))>;
template <class R>
using names_device =
    decltype(std::declval<std::optional<device_id>&>() = std::declval<const R&>().device());
template <class R>
using may_be_empty =
    std::enable_if_t<std::is_same_v<decltype(std::declval<const R&>().has_value()), bool>>;

namespace comparison {

// A type with no `==` may still find that of `any_resource`, through a template argument and two
// conversions, and would call itself for ever. This one makes that ambiguous.
struct anything {
  template <class T>
  anything(const T&);  // NOLINT(google-explicit-constructor)
};
void operator==(anything, anything) = delete;

template <class R>
using equality = decltype(std::declval<const R&>() == std::declval<const R&>());

}  // namespace comparison

using comparison::equality;

template <class R>
inline constexpr bool is_resource = is_valid<named_sync, R> || is_valid<plain_sync, R>;

template <class R>
using states_access = decltype(R::HOST_ACCESSIBLE);
template <class R>
using says_host_accessible = std::enable_if_t<R::HOST_ACCESSIBLE>;
template <class R>
using says_host_only = std::enable_if_t<!R::DEVICE_ACCESSIBLE>;

template <class R, class Property, class = void>
inline constexpr bool has_property = false;
template <class R, class Property>
inline constexpr bool has_property<
    R, Property,
    std::void_t<decltype(sizeof(Property)),
                decltype(get_property(std::declval<const R&>(), std::declval<Property>()))>> = true;

template <class R>
constexpr memory_access find_access() noexcept {
  if constexpr (is_valid<says_host_only, R>) {
    return memory_access::host;
  } else if constexpr (is_valid<states_access, R>) {
    return R::HOST_ACCESSIBLE ? memory_access::host_and_device : memory_access::device;
  } else if constexpr (is_resource<R>) {
    return !has_property<R, cccl::host_accessible>    ? memory_access::device
           : has_property<R, cccl::device_accessible> ? memory_access::host_and_device
                                                      : memory_access::host;
  } else {
    return memory_access::device;
  }
}

/// Device memory, unless the resource's constants or its `cuda::mr` properties say otherwise.
template <class R>
inline constexpr memory_access access_of = find_access<R>();

template <class R, memory_access Access>
inline constexpr bool offers =
    access_of<R> == Access || access_of<R> == memory_access::host_and_device;

}  // namespace millpond::detail
