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
using equality = decltype(std::declval<const R&>() == std::declval<const R&>());
template <class R>
using names_device =
    decltype(std::declval<std::optional<device_id>&>() = std::declval<const R&>().device());
template <class R>
using says_host_accessible = std::enable_if_t<R::HOST_ACCESSIBLE>;
template <class R>
using says_host_only = std::enable_if_t<!R::DEVICE_ACCESSIBLE>;

template <class R>
inline constexpr bool is_resource = is_valid<named_sync, R> || is_valid<plain_sync, R>;

/// Device memory, unless the resource says otherwise.
template <class R>
inline constexpr memory_access access_of =
    is_valid<says_host_only, R>         ? memory_access::host
    : is_valid<says_host_accessible, R> ? memory_access::host_and_device
                                        : memory_access::device;

template <class R, memory_access Access>
inline constexpr bool offers =
    access_of<R> == Access || access_of<R> == memory_access::host_and_device;

}  // namespace millpond::detail
