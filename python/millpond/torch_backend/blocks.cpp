// Making blocks, and finding them again.

#include <dlfcn.h>

#include <cstdlib>
#include <cstring>

#include <millpond/detail/framework.hpp>
#include <millpond/region.hpp>

#include "backend.hpp"
#include "own_state.hpp"

namespace millpond::torch {
namespace {

c10::DataPtr own(void* pointer, c10::DeleterFnPtr deleter, DeviceIndex device) {
  return {pointer, pointer, deleter, c10::Device{c10::DeviceType::CUDA, device}};
}

}  // namespace

c10::DataPtr backend::allocate(size_t bytes) {
  const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream();
  cudaStream_t handle = stream.stream();
  const DeviceIndex device = stream.device_index();
  return own(allocate_block(device, bytes, handle, is_external_stream(stream, handle),
                            __builtin_return_address(0)),
             &delete_block, device);
}

void* backend::raw_alloc(size_t bytes) { return allocate(bytes).release_context(); }

void* backend::raw_alloc_with_stream(size_t bytes, cudaStream_t stream) {
  const c10::cuda::CUDAStream current = c10::cuda::getCurrentCUDAStream();
  const bool is_external =
      stream != nullptr && (stream != current.stream() || is_external_stream(current, stream));
  return allocate_block(current.device_index(), bytes, stream, is_external, nullptr);
}

void* backend::allocate_block(DeviceIndex device, size_t bytes, cudaStream_t stream,
                              bool is_external, const void* caller) {
  if (bytes == 0) return nullptr;
  const bool is_private = pools_.divert(device, stream);
  const detail::region_choice* const region =
      is_private ? pools_.region_for(device, stream) : detail::current_region();
  std::optional<region_scope> outside;
  if (region != nullptr && caller != nullptr && is_for_own_state(caller, bytes)) [[unlikely]] {
    outside.emplace(nullptr);
  } else if (is_private) [[unlikely]] {
    return allocate_privately(device, bytes, stream, region);
  }
  block made;
  made.requested = bytes;
  made.stream = stream;
  made.made_at = history_.gather(api::RecordContext::STATE);
  if (devices_[device].waiting.any()) [[unlikely]] {
    give_back_waiting(device, false);
  }
  if (is_external) [[unlikely]] {
    const auto id = detail::id_of_stream(device_id{device}, stream);
    made.external_id.emplace(id);
    if (id) detail::return_stranded(device_id{device}, *id, stream);
  }
  static_cast<lease&>(made) = observer_ == nullptr ? take(device, bytes, stream)
                                                   : take_observed(device, bytes, stream, caller);

  void* const pointer = made.pointer;
  const std::optional<block> copy = is_watched() ? std::optional{made} : std::nullopt;
  {
    const std::lock_guard lock{mutex_};
    devices_[device].counts.add(made.size(), bytes);
    made.captures_before = captures_begun_;
    blocks_.emplace(pointer, std::move(made));
  }
  if (!copy) return pointer;
  c10::DataPtr until_announced = own(pointer, &delete_block, device);
  announce(*copy, true, copy->made_at);
  return until_announced.release_context();
}

void* backend::allocate_privately(DeviceIndex device, size_t bytes, cudaStream_t stream,
                                  const detail::region_choice* region) {
  TORCH_CHECK_WITH(OutOfMemoryError, bytes < std::size_t{1} << 60,
                   "CUDA out of memory. Tried to allocate more than 1 EiB.");
  // The pool may have a free block, and so ask millpond for nothing.
  if (region != nullptr) detail::require_awake(*region);
  devices_[device].has_private_blocks = true;
  if (!detail::id_of_stream(device_id{device}, stream)) pools_.announce_capture(device, stream);
  // A segment is idle memory, as natively: a program may count on a private pool not to get what a
  // tensor outside it has just freed. And it belongs to its pool, not to the graph that happens to
  // need it first, to which a request on the stream would tie it.
  void* const pointer = pools_.allocate(
      bytes, stream,
      [&](std::size_t segment) {
        std::optional<region_scope> of_pool;
        if (region != nullptr) of_pool.emplace(region->name, region_options{.keep = region->keep});
        return take(device, segment, stream, true);
      },
      [&](std::size_t segment) { return promise_room(device, segment, stream); });
  absorb_private_figures(device);
  return pointer;
}

lease backend::take(DeviceIndex device, size_t bytes, cudaStream_t stream, bool is_idle) {
  TORCH_CHECK(is_in_foreign_region_ == nullptr || !is_in_foreign_region_(),
              "millpond: the preloaded torch_memory_saver can't pause memory that millpond "
              "supplies. Import millpond.memory_saver in its place, or set its hook_mode to "
              "\"torch\"");
  constexpr std::size_t alignment = detail::framework_alignment;
  lease taken{resource_of(device), nullptr, bytes, device};
  if (!devices_[device].is_checked.load(std::memory_order_relaxed)) {
    taken.bytes = bytes = rounded(bytes);
  }
  detail::bind_stream(taken.source, device_id{device}, stream);
  for (bool is_retry = false;; is_retry = true) {
    try {
      taken.pointer = is_idle ? taken.source.allocate_sync(bytes, alignment)
                              : taken.source.allocate(stream, bytes, alignment);
      return taken;
    } catch (const std::bad_alloc& error) {
      if (is_retry) fail(device, bytes, stream, error);
    }
    find_idle_memory(device, stream);
  }
}

lease backend::take_observed(DeviceIndex device, size_t bytes, cudaStream_t stream,
                             const void* caller) {
  // The recording that the settings ask for begins with the device's pool.
  std::ignore = resource_of(device);
  if (!detail::is_recording()) return take(device, bytes, stream);
  detail::request_origin origin;
  // A workspace of cuBLAS outlives the pass that first needs it.
  if (caller != nullptr && is_for_own_state(caller, bytes)) origin.phase = detail::job_phase::other;
  observer_.load()(origin);
  const detail::origin_scope described{std::move(origin)};
  return take(device, bytes, stream);
}

backend::thread_test backend::find_preloaded_saver() noexcept {
  const char* const preloaded = std::getenv("LD_PRELOAD");
  if (preloaded == nullptr || std::strstr(preloaded, "torch_memory_saver") == nullptr)
    return nullptr;
  return reinterpret_cast<thread_test>(dlsym(RTLD_DEFAULT, "tms_get_interesting_region"));
}

void backend::find_idle_memory(DeviceIndex device, cudaStream_t stream) {
  // These free the tensors that other processes have let go of.
  for (const std::string& name : c10::FreeCudaMemoryCallbacksRegistry()->Keys()) {
    c10::FreeCudaMemoryCallbacksRegistry()->Create(name)->Execute();
  }
  give_back_postponed();
  // Another library may be capturing, unannounced.
  if (!detail::is_capturing(device_id{device}, stream) &&
      !detail::is_capturing(device_id{device}, c10::cuda::getCurrentCUDAStream(device).stream())) {
    hand_over_idle(device);
    reclaim(device);
  }
  const std::lock_guard lock{mutex_};
  devices_[device].counts.count_retry();
}

void backend::delete_block(void* pointer) { instance()->raw_delete(pointer); }

void backend::raw_delete(void* pointer) {
  // In a forked child, another thread may have held the lock.
  if (pointer == nullptr || detail::is_shut_down()) return;
  std::unique_lock lock{mutex_};
  const auto found = blocks_.find(pointer);
  if (found == blocks_.end()) [[unlikely]] {
    lock.unlock();
    native_.raw_delete(pointer);
    for (DeviceIndex device = 0; device < most_devices; ++device) {
      if (devices_[device].has_private_blocks) absorb_private_figures(device);
    }
    return;
  }
  block freed = std::move(found->second);
  blocks_.erase(found);
  devices_[freed.device].counts.remove(freed.size(), freed.requested);
  lock.unlock();

  try {
    if (is_watched()) {
      const context where = history_.gather(api::RecordContext::ALL);
      announce(freed, false, where != nullptr ? where : freed.made_at);
    }
  } catch (...) {
    detail::report_exception(pointer);
  }
  give_back(freed);
}

api::CheckpointDelta backend::setCheckpointPoolState(DeviceIndex device,
                                                     std::shared_ptr<api::AllocatorState> state) {
  api::CheckpointDelta delta = native_.setCheckpointPoolState(device, std::move(state));
  // PyTorch knows a tensor that it may take from its owner by the allocator's deleter.
  for (c10::DataPtr& each : delta.dataptrs_allocd) {
    each = own(each.release_context(), &delete_block, device);
  }
  absorb_private_figures(device);
  return delta;
}

std::optional<block> backend::look_up(const void* pointer) {
  const std::lock_guard lock{mutex_};
  const auto found = blocks_.find(pointer);
  return found != blocks_.end() ? std::optional{found->second} : std::nullopt;
}

void* backend::getBaseAllocation(void* pointer, size_t* bytes) {
  const std::optional<block> found = look_up(pointer);
  if (!found) return native_.getBaseAllocation(pointer, bytes);
  if (bytes != nullptr) *bytes = found->bytes;
  return pointer;
}

}  // namespace millpond::torch
