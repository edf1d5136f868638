// The life of a block.

#include <algorithm>

#include <c10/util/ScopeExit.h>

#include <millpond/default_resource.hpp>
#include <millpond/detail/framework.hpp>
#include <millpond/detail/placement.hpp>
#include <millpond/device_guard.hpp>

#include "backend.hpp"

namespace millpond::torch {
namespace {

// PyTorch's own streams live as long as the process. An external one's id is its handle.
bool is_external_stream(const c10::cuda::CUDAStream& stream, cudaStream_t handle) noexcept {
  return handle != nullptr && reinterpret_cast<std::intptr_t>(handle) == stream.id();
}

c10::DataPtr own(void* pointer, c10::DeleterFnPtr deleter, DeviceIndex device) {
  return {pointer, pointer, deleter, c10::Device{c10::DeviceType::CUDA, device}};
}

// A placement orders streams of any two devices. It needs a resource, if only to name the device.
detail::placement place(DeviceIndex device, cudaStream_t stream) {
  const device_guard guard{device_id{device}};
  return {stream, detail::unwrap(any_resource<>{default_resource{}})};
}

}  // namespace

c10::DataPtr backend::allocate(size_t bytes) {
  const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream();
  cudaStream_t handle = stream.stream();
  const DeviceIndex device = stream.device_index();
  return own(allocate_block(device, bytes, handle, is_external_stream(stream, handle)),
             &delete_block, device);
}

void* backend::raw_alloc(size_t bytes) { return allocate(bytes).release_context(); }

void* backend::raw_alloc_with_stream(size_t bytes, cudaStream_t stream) {
  const c10::cuda::CUDAStream current = c10::cuda::getCurrentCUDAStream();
  const bool is_external =
      stream != nullptr && (stream != current.stream() || is_external_stream(current, stream));
  return allocate_block(current.device_index(), bytes, stream, is_external);
}

void* backend::allocate_block(DeviceIndex device, size_t bytes, cudaStream_t stream,
                              bool is_external) {
  if (bytes == 0) return nullptr;
  if (pools_.divert(device, stream)) [[unlikely]] {
    return allocate_privately(device, bytes, stream);
  }
  block made;
  made.requested = bytes;
  made.stream = stream;
  made.made_at = history_.gather(api::RecordContext::STATE);
  if (is_external) [[unlikely]] {
    const auto id = detail::id_of_stream(device_id{device}, stream);
    made.external_id.emplace(id);
    if (id) give_back_stranded(device, *id, stream);
  }
  static_cast<lease&>(made) = take(device, bytes, stream);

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

void* backend::allocate_privately(DeviceIndex device, size_t bytes, cudaStream_t stream) {
  TORCH_CHECK_WITH(OutOfMemoryError, bytes < std::size_t{1} << 60,
                   "CUDA out of memory. Tried to allocate more than 1 EiB.");
  devices_[device].has_private_blocks = true;
  void* const pointer = pools_.allocate(bytes, stream, [&](std::size_t segment) {
    // A segment belongs to its pool, not to the graph that happens to need it first. The resource
    // would tie it to that graph, of whose end the driver tells only some time later.
    const bool captures = !detail::id_of_stream(device_id{device}, stream);
    return take(device, segment, stream, captures);
  });
  absorb_private_figures(device);
  return pointer;
}

lease backend::take(DeviceIndex device, size_t bytes, cudaStream_t stream, bool is_idle) {
  lease taken{resource_of(device), nullptr, bytes, device};
  if (!devices_[device].is_checked.load(std::memory_order_relaxed)) {
    taken.bytes = bytes = rounded(bytes);
  }
  for (bool is_retry = false;; is_retry = true) {
    bool out_of_reach = false;
    try {
      taken.pointer =
          is_idle ? taken.source.allocate_sync(bytes) : taken.source.allocate(stream, bytes);
      return taken;
    } catch (const out_of_memory& error) {
      if (is_retry) fail(device, bytes, stream, error);
      out_of_reach = error.figures().unfenced_bytes + error.figures().graph_bytes != 0;
    } catch (const std::bad_alloc& error) {
      if (is_retry) fail(device, bytes, stream, error);
    }
    // These free the tensors that other processes have let go of.
    for (const std::string& name : c10::FreeCudaMemoryCallbacksRegistry()->Keys()) {
      c10::FreeCudaMemoryCallbacksRegistry()->Create(name)->Execute();
    }
    give_back_postponed();
    // Another library may be capturing, unknown to the private pools.
    if (detail::id_of_stream(device_id{device}, stream)) release_idle(device, out_of_reach);
    const std::lock_guard lock{mutex_};
    devices_[device].counts.count_retry();
  }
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

void backend::give_back(block& freed) {
  // The default stream never captures.
  if (freed.stream == nullptr && !freed.is_shared) [[likely]] {
    return freed.give_back(freed.stream);
  }
  ++frees_under_way_;
  const auto finish = c10::make_scope_exit([this] { --frees_under_way_; });
  try {
    if (has_captures_ && postpone(freed)) return;
    if (freed.external_id) return strand(freed);
    if (freed.other_users.empty()) return freed.give_back(freed.stream);
    const detail::placement owner = place(freed.device, freed.stream);
    for (const c10::cuda::CUDAStream& user : freed.other_users) {
      owner.wait_for(place(user.device_index(), user.stream()));
    }
    freed.give_back(freed.stream);
  } catch (...) {
    // Its last use is unknown, so it is kept.
    detail::report_exception(freed.pointer);
  }
}

void backend::strand(block& freed) {
  device_state& state = devices_[freed.device];
  for (const c10::cuda::CUDAStream& each : freed.other_users) {
    const detail::placement user = place(each.device_index(), each.stream());
    if (device_pool* const pool = detail::pool_under(freed.source)) {
      std::call_once(state.relay_made, [&] { state.relay.emplace(device_id{freed.device}); });
      place(freed.device, state.relay->get()).wait_for(user);
      pool->use_on(freed.pointer, *state.relay);
    } else {
      user.synchronize();
    }
  }
  const std::lock_guard lock{mutex_};
  state.stranded[*freed.external_id].push_back(freed);
}

void backend::give_back_stranded(DeviceIndex device, std::uint64_t id, cudaStream_t stream) {
  std::unique_lock lock{mutex_};
  auto waiting = devices_[device].stranded.extract(id);
  lock.unlock();
  if (waiting.empty()) return;
  for (lease& each : waiting.mapped()) each.give_back(stream);
}

void backend::recordStream(const c10::DataPtr& data, c10::cuda::CUDAStream stream) {
  // Another deleter means memory that someone else owns, as another process's.
  if (data.get() == nullptr || data.get_deleter() != &delete_block) return;
  cudaStream_t handle = stream.stream();
  std::unique_lock lock{mutex_};
  const auto found = blocks_.find(data.get());
  if (found == blocks_.end()) {
    lock.unlock();
    pools_.expect_waiting_blocks();
    c10::DataPtr borrowed = own(data.get(), native_.raw_deleter(), data.device().index());
    const auto hand_back = c10::make_scope_exit([&] { borrowed.release_context(); });
    return native_.recordStream(borrowed, stream);
  }
  block& used = found->second;
  const bool is_local = stream.device_index() == used.device;
  if (is_local && handle == used.stream) return;
  used.is_shared = true;
  used.has_external_user |= is_external_stream(stream, handle);
  // To a pool, the null handle means the default stream of its own device.
  const bool is_ambiguous = !is_local && handle == nullptr;
  // A pool needs the stream until it has the block back, which for a stranded one is much later.
  const bool may_die_first = used.external_id && is_external_stream(stream, handle) &&
                             detail::id_of_stream(device_id{stream.device_index()}, handle);
  device_pool* const pool =
      is_ambiguous || may_die_first ? nullptr : detail::pool_under(used.source);
  if (pool != nullptr) {
    lock.unlock();
    pool->use_on(data.get(), handle);
  } else if (std::ranges::find(used.other_users, stream) == used.other_users.end()) {
    used.other_users.push_back(stream);
  }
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

std::optional<backend::block> backend::look_up(const void* pointer) {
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

api::ShareableHandle backend::shareIpcHandle(void* pointer) {
  const std::optional<block> found = look_up(pointer);
  const std::optional<DeviceIndex> device = found ? found->device : pools_.device_of(pointer);
  if (!device) return native_.shareIpcHandle(pointer);
  // A bare handle is a form that every PyTorch can open.
  const detail::shared_block shared = detail::share_block(device_id{*device}, pointer);
  return {static_cast<std::ptrdiff_t>(shared.offset), {shared.handle.begin(), shared.handle.end()}};
}

}  // namespace millpond::torch
