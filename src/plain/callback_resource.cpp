#include <millpond/callback_resource.hpp>

#include <stdexcept>

#include "driver/scopes.hpp"
#include "plain/allocation.hpp"
#include "support/faults.hpp"

namespace millpond::detail {

struct callbacks::state {
  /// The device's, or else the caller's.
  [[nodiscard]] CUcontext context() const {
    driver::require_open();
    CUcontext current = device ? nullptr : driver::current_context();
    return current != nullptr ? current : driver::primary_context(device.value_or(device_id{0}));
  }

  [[nodiscard]] std::uintptr_t acquire(stream_ref stream, std::size_t bytes) const {
    void* pointer = nullptr;
    try {
      pointer = on_allocate(stream, bytes);
    } catch (const out_of_memory&) {
      throw;
    } catch (const std::bad_alloc& error) {
      throw driver::refusal{error.what()};
    }
    if (pointer == nullptr) throw driver::refusal{"the callback returned null"};
    return reinterpret_cast<std::uintptr_t>(pointer);
  }

  void release(stream_ref stream, const plain::allocation& made) const {
    on_deallocate(stream, reinterpret_cast<void*>(made.address), made.bytes);
  }

  allocate_callback on_allocate;
  deallocate_callback on_deallocate;
  std::optional<device_id> device;
  plain::allocation_table live;
};

callbacks::callbacks(allocate_callback on_allocate, deallocate_callback on_deallocate,
                     std::optional<device_id> device)
    : state_{std::make_shared<state>()} {
  if (!on_allocate || !on_deallocate) {
    throw std::invalid_argument{"a callback_resource needs both of its functions"};
  }
  static_cast<void>(driver::device_handle(device.value_or(device_id{0})));
  state_->on_allocate = std::move(on_allocate);
  state_->on_deallocate = std::move(on_deallocate);
  state_->device = device;
}

void* callbacks::allocate(stream_ref stream, std::size_t bytes, std::size_t alignment) {
  if (bytes == 0) return nullptr;
  try {
    const driver::call_scope scope{state_->context()};
    return state_->live.allocate(
        bytes, alignment, {}, [&](std::size_t padded) { return state_->acquire(stream, padded); },
        [&](const plain::allocation& made) { state_->release(stream, made); });
  } catch (const driver::refusal& refused) {
    plain::throw_out_of_memory(out_of_memory_reason::upstream, bytes, state_->device,
                               refused.what());
  }
}

void callbacks::deallocate(stream_ref stream, void* pointer) noexcept {
  const auto made = state_->live.take(pointer, nullptr);
  if (!made) return;
  try {
    const driver::call_scope scope{state_->context()};
    state_->release(stream, *made);
  } catch (...) {
    report_current_exception(pointer);
  }
}

void* callbacks::allocate_sync(std::size_t bytes, std::size_t alignment) {
  if (bytes == 0) return nullptr;
  const driver::context_scope scope{state_->context()};
  return plain::wait_for_legacy_stream(
      allocate(stream_ref::legacy(), bytes, alignment),
      [&](void* block) { deallocate(stream_ref::legacy(), block); });
}

std::optional<device_id> callbacks::device() const noexcept { return state_->device; }

}  // namespace millpond::detail
