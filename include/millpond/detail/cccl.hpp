#pragma once

// Names CCCL's two properties where CCCL 3.0 or later is on the include path, and stand-ins where
// it isn't. They appear only in aliases and constraints, so no layout or symbol depends on them.

#if __has_include(<cuda/version>)
#include <cuda/version>
#endif

#if defined(CCCL_VERSION) && CCCL_VERSION >= 3000000
#include <cuda/std/version>
#define MILLPOND_DETAIL_CCCL CCCL_VERSION
#else
#define MILLPOND_DETAIL_CCCL 0
#endif

// Later releases leave cuda::mr out where the CUDA runtime's headers are missing.
#ifdef _CCCL_HAS_CTK
#if MILLPOND_DETAIL_CCCL >= 3001000 && !_CCCL_HAS_CTK()
#undef MILLPOND_DETAIL_CCCL
#define MILLPOND_DETAIL_CCCL 0
#endif
#endif

#if MILLPOND_DETAIL_CCCL >= 3001000
// The public header takes seconds to compile.
#if __has_include(<cuda/__memory_resource/properties.h>)
#include <cuda/__memory_resource/properties.h>
#else
#include <cuda/memory_resource>
#endif
#elif MILLPOND_DETAIL_CCCL != 0
// In 3.0 the header stays empty for good if it is included before the user has defined
// LIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE.
namespace cuda::mr {
inline namespace _LIBCUDACXX_ABI_NAMESPACE {  // NOLINT(readability-identifier-naming)
struct device_accessible;
struct host_accessible;
}  // namespace _LIBCUDACXX_ABI_NAMESPACE
}  // namespace cuda::mr
#endif

namespace millpond::detail::cccl {

#if MILLPOND_DETAIL_CCCL != 0
using ::cuda::mr::device_accessible;
using ::cuda::mr::host_accessible;
#else
struct device_accessible {};
struct host_accessible {};
#endif

#if MILLPOND_DETAIL_CCCL >= 3002000
using ::cuda::mr::properties_list;
#else
template <class...>
struct properties_list {};
#endif

}  // namespace millpond::detail::cccl

#undef MILLPOND_DETAIL_CCCL
