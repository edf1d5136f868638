// The calls about the driver's default pool, in whose name stream-ordered blocks are served.

#include <algorithm>
#include <cstdint>
#include <span>

#include <millpond/detail/framework.hpp>

#include "intercept/handlers.hpp"
#include "intercept/ledger.hpp"

namespace millpond::intercept {
namespace {

/// Has `amend` add millpond's part to a call that succeeded on a served device's default pool.
template <class Amend>
CUresult amended(CUresult result, CUmemoryPool pool, Amend amend) {
  if (result != CUDA_SUCCESS) return result;
  const verdict ours = attempt([&] {
    for (served_device* each : served_devices()) {
      if (each->driver_pool == pool) amend(*each);
    }
    return CUDA_SUCCESS;
  });
  return ours.value_or(result);
}

// Only live blocks count as reserved, since `cuMemGetInfo` gives the freed ones as free.
std::atomic<std::size_t>* figure_of(served_device& home, CUmemPool_attribute attribute) {
  switch (attribute) {
    case CU_MEMPOOL_ATTR_USED_MEM_CURRENT:
    case CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT: return &home.ordered_bytes;
    case CU_MEMPOOL_ATTR_USED_MEM_HIGH: return &home.most_used_bytes;
    case CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH: return &home.most_reserved_bytes;
    default: return nullptr;
  }
}

}  // namespace

CUresult open_driver_pool(real_call<CUmemoryPool, const CUmemAccessDesc*, size_t> real,
                          CUmemoryPool pool, const CUmemAccessDesc* rights, size_t count) {
  const CUresult result = real(pool, rights, count);
  if (result != CUDA_SUCCESS) return result;
  const verdict ours = attempt([&] {
    for (const CUmemAccessDesc& each : std::span{rights, count}) {
      if (each.location.type == CU_MEM_LOCATION_TYPE_DEVICE) {
        admit_device(device_id{each.location.id});
      }
    }
    return CUDA_SUCCESS;
  });
  return ours.value_or(result);
}

CUresult describe_driver_pool(real_call<CUmemoryPool, CUmemPool_attribute, void*> real,
                              CUmemoryPool pool, CUmemPool_attribute attribute, void* value) {
  return amended(real(pool, attribute, value), pool, [&](served_device& home) {
    if (const auto* const figure = figure_of(home, attribute)) {
      *static_cast<cuuint64_t*>(value) += *figure;
    }
  });
}

// The driver accepts a figure only to reset a peak.
CUresult adjust_driver_pool(real_call<CUmemoryPool, CUmemPool_attribute, void*> real,
                            CUmemoryPool pool, CUmemPool_attribute attribute, void* value) {
  return amended(real(pool, attribute, value), pool, [&](served_device& home) {
    auto* const figure = figure_of(home, attribute);
    if (figure != nullptr && figure != &home.ordered_bytes) *figure = home.ordered_bytes.load();
  });
}

CUresult trim_driver_pool(real_call<CUmemoryPool, size_t> real, CUmemoryPool pool, size_t keep) {
  return amended(real(pool, keep), pool, [keep](served_device& home) {
    const std::size_t others = surplus(home.pool.usage().live_bytes, home.ordered_bytes);
    detail::pool_access::trim_at_once(home.pool, others + std::min(keep, SIZE_MAX - others));
  });
}

}  // namespace millpond::intercept
