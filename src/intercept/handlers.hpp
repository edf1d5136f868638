#pragma once

#include <memory>
#include <optional>
#include <stdexcept>

#include <millpond/errors.hpp>

#include "driver/driver.hpp"
#include "intercept/calls.hpp"
#include "support/faults.hpp"

// What stands in for each call of calls.hpp. None throws.
namespace millpond::intercept {

template <class... Arguments>
using real_call = CUresult (*)(Arguments...);

/// Empty where the call is left to the driver.
using verdict = std::optional<CUresult>;

/// Runs millpond's part of a call, unless the process is exiting or is a forked child. The driver's
/// own failures are left for it to repeat, in the way that the program expects.
template <class Part>
verdict attempt(Part part) noexcept {
  if (driver::closed()) return std::nullopt;
  try {
    return part();
  } catch (const std::bad_alloc&) {
    return CUDA_ERROR_OUT_OF_MEMORY;
  } catch (const cuda_error&) {
    return std::nullopt;
  } catch (...) {
    report_current_exception();
    return CUDA_ERROR_INVALID_VALUE;
  }
}

// allocations.cpp

/// Whether any pool gave idle memory back.
[[nodiscard]] bool make_room() noexcept;

/// For a call that has run out of memory: the driver would have had what the program has freed.
template <class... Arguments>
CUresult retry_with_room(real_call<Arguments...> real, Arguments... arguments) {
  return make_room() ? real(arguments...) : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult allocate(real_call<CUdeviceptr*, size_t> real, CUdeviceptr* block, size_t bytes);
CUresult allocate_pitched(real_call<CUdeviceptr*, size_t*, size_t, size_t, unsigned> real,
                          CUdeviceptr* block, size_t* pitch, size_t width, size_t height,
                          unsigned element);
CUresult allocate_in_order(real_call<CUdeviceptr*, size_t, CUstream> real, CUdeviceptr* block,
                           size_t bytes, CUstream stream);
CUresult allocate_from_pool(real_call<CUdeviceptr*, size_t, CUmemoryPool, CUstream> real,
                            CUdeviceptr* block, size_t bytes, CUmemoryPool pool, CUstream stream);
CUresult allocate_page(
    real_call<CUmemGenericAllocationHandle*, size_t, const CUmemAllocationProp*, unsigned long long>
        real,
    CUmemGenericAllocationHandle* page, size_t bytes, const CUmemAllocationProp* kind,
    unsigned long long flags);
CUresult allocate_managed(real_call<CUdeviceptr*, size_t, unsigned> real, CUdeviceptr* block,
                          size_t bytes, unsigned flags);
CUresult release(real_call<CUdeviceptr> real, CUdeviceptr address);
CUresult release_in_order(real_call<CUdeviceptr, CUstream> real, CUdeviceptr address,
                          CUstream stream);
/// Has the process print at its exit how many allocations were served.
void summarize_at_exit();

// queries.cpp

CUresult describe_memory(real_call<size_t*, size_t*> real, size_t* free, size_t* total);
CUresult find_range(real_call<CUdeviceptr*, size_t*, CUdeviceptr> real, CUdeviceptr* start,
                    size_t* bytes, CUdeviceptr inside);
CUresult get_attribute(real_call<void*, CUpointer_attribute, CUdeviceptr> real, void* value,
                       CUpointer_attribute attribute, CUdeviceptr inside);
CUresult get_attributes(real_call<unsigned, CUpointer_attribute*, void**, CUdeviceptr> real,
                        unsigned count, CUpointer_attribute* attributes, void** values,
                        CUdeviceptr inside);
CUresult set_attribute(real_call<const void*, CUpointer_attribute, CUdeviceptr> real,
                       const void* value, CUpointer_attribute attribute, CUdeviceptr inside);
CUresult retain_page(real_call<CUmemGenericAllocationHandle*, void*> real,
                     CUmemGenericAllocationHandle* page, void* inside);

// ipc.cpp

CUresult make_ipc_handle(real_call<CUipcMemHandle*, CUdeviceptr> real, CUipcMemHandle* handle,
                         CUdeviceptr inside);
CUresult open_ipc_handle(real_call<CUdeviceptr*, CUipcMemHandle, unsigned> real, CUdeviceptr* block,
                         CUipcMemHandle handle, unsigned flags);
CUresult close_ipc_handle(real_call<CUdeviceptr> real, CUdeviceptr block);
void close_ipc_handles(device_id device);
/// Lets the device use the opened handles of its peers, now and later.
void admit_to_ipc_handles(device_id user);

// driver_pool.cpp

CUresult open_driver_pool(real_call<CUmemoryPool, const CUmemAccessDesc*, size_t> real,
                          CUmemoryPool pool, const CUmemAccessDesc* rights, size_t count);
CUresult describe_driver_pool(real_call<CUmemoryPool, CUmemPool_attribute, void*> real,
                              CUmemoryPool pool, CUmemPool_attribute attribute, void* value);
CUresult adjust_driver_pool(real_call<CUmemoryPool, CUmemPool_attribute, void*> real,
                            CUmemoryPool pool, CUmemPool_attribute attribute, void* value);
CUresult trim_driver_pool(real_call<CUmemoryPool, size_t> real, CUmemoryPool pool, size_t keep);

// contexts.cpp

CUresult enable_peer(real_call<CUcontext, unsigned> real, CUcontext owner, unsigned flags);
CUresult reset_device(real_call<CUdevice> real, CUdevice device);

/// Null for a stream that the driver is going to refuse.
[[nodiscard]] std::shared_ptr<void> announce_capture_on(CUstream stream) noexcept;
void keep_until_capture_ends(CUstream stream, std::shared_ptr<void> announcement) noexcept;

template <class... Rest>
CUresult begin_capture(real_call<CUstream, Rest...> real, CUstream stream, Rest... rest) {
  std::shared_ptr<void> announcement = announce_capture_on(stream);
  const CUresult result = real(stream, rest...);
  if (result == CUDA_SUCCESS) keep_until_capture_ends(stream, std::move(announcement));
  return result;
}

CUresult end_capture(real_call<CUstream, CUgraph*> real, CUstream stream, CUgraph* graph);

}  // namespace millpond::intercept
