// `cuda_resource` and `managed_resource`, whose memory `cuMemFree` frees.

#include <list>
#include <stdexcept>
#include <string>

#include <millpond/cuda_resource.hpp>
#include <millpond/managed_resource.hpp>

#include "adaptors/process_meter.hpp"
#include "driver/device.hpp"
#include "driver/managed_memory.hpp"
#include "driver/scopes.hpp"
#include "driver/stream.hpp"
#include "plain/allocation.hpp"
#include "support/faults.hpp"

namespace millpond {
namespace {

/// One kind of memory, on every device. A block's owner is its device's primary context.
class direct_memory {
 public:
  explicit direct_memory(std::uintptr_t (*acquire)(std::size_t)) : acquire_{acquire} {}

  void* allocate(device_id device, std::size_t bytes, std::size_t alignment) {
    if (bytes == 0) return nullptr;
    CUcontext context = driver::primary_context(device);
    release_behind_dead_graphs();
    try {
      const driver::call_scope scope{context};
      return process_meter::allocated(
          live_.allocate(bytes, alignment, {.owner = context, .context = context}, acquire_,
                         release),
          bytes);
    } catch (const driver::refusal& refused) {
      plain::throw_out_of_memory(out_of_memory_reason::device_full, bytes, device, refused.what());
    }
  }

  /// A null `stream` is a synchronous free.
  void deallocate(device_id device, CUstream stream, void* block, std::size_t bytes) noexcept {
    if (driver::closed()) return;
    try {
      const auto made = live_.take(block, driver::primary_context(device));
      if (!made) return;
      process_meter::freed(block, bytes);
      if (stream == nullptr || wait_or_defer(stream, *made)) release(*made);
      release_behind_dead_graphs();
    } catch (...) {
      report_current_exception(block);
    }
  }

 private:
  struct graph_block {
    plain::allocation made;
    driver::graph_watch graph_gone;
  };

  static void release(const plain::allocation& made) {
    const driver::call_scope scope{made.context};
    driver::deallocate(made.address);
  }

  /// False if a graph now holds the block. `cuMemFree` waits only for its own context, which
  /// covers a stream that can't be waited for, unless that is of another one.
  bool wait_or_defer(CUstream stream, const plain::allocation& made) {
    const driver::call_scope scope{made.context};
    if (!driver::accepts_work(stream)) return true;
    if (!driver::is_capturing(stream)) {
      detail::synchronize(stream);
      return true;
    }
    const auto capture = driver::capture_of(stream);
    if (!capture) return true;
    std::list<graph_block> deferred{{made, driver::watch_graph(capture->graph)}};
    const std::lock_guard lock{mutex_};
    in_graphs_.splice(in_graphs_.end(), deferred);
    return false;
  }

  void release_behind_dead_graphs() {
    while (const auto made = take_behind_dead_graph()) release(*made);
  }

  std::optional<plain::allocation> take_behind_dead_graph() {
    const std::lock_guard lock{mutex_};
    const auto found = std::ranges::find_if(
        in_graphs_, [](const graph_block& held) { return held.graph_gone->load(); });
    if (found == in_graphs_.end()) return std::nullopt;
    const plain::allocation made = found->made;
    in_graphs_.erase(found);
    return made;
  }

  std::uintptr_t (*acquire_)(std::size_t);
  plain::allocation_table live_;
  std::mutex mutex_;
  std::list<graph_block> in_graphs_;
};

// Never destroyed, as static objects may free blocks.
template <std::uintptr_t (*Acquire)(std::size_t)>
direct_memory& memory_from() {
  static auto* const memory = new direct_memory{Acquire};
  return *memory;
}

constexpr auto device_memory = memory_from<driver::allocate>;
constexpr auto managed_memory = memory_from<driver::allocate_managed>;

}  // namespace

cuda_resource::cuda_resource(device_id device) : device_{device} {
  static_cast<void>(driver::device_handle(device));
  device_memory();
}

void* cuda_resource::do_allocate_sync(std::size_t bytes, std::size_t alignment) {
  return device_memory().allocate(device_, bytes, alignment);
}

void cuda_resource::do_deallocate(stream_ref stream, void* pointer, std::size_t bytes,
                                  std::size_t /*alignment*/) noexcept {
  device_memory().deallocate(device_, stream.get(), pointer, bytes);
}

void cuda_resource::do_deallocate_sync(void* pointer, std::size_t bytes,
                                       std::size_t /*alignment*/) noexcept {
  device_memory().deallocate(device_, nullptr, pointer, bytes);
}

managed_resource::managed_resource(device_id device) : device_{device} {
  if (!driver::has(device, CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY)) {
    throw std::invalid_argument{"device " + std::to_string(device.value()) +
                                " has no managed memory; use device_pool or pinned_pool"};
  }
  managed_memory();
}

void* managed_resource::do_allocate_sync(std::size_t bytes, std::size_t alignment) {
  return managed_memory().allocate(device_, bytes, alignment);
}

void managed_resource::do_deallocate(stream_ref stream, void* pointer, std::size_t bytes,
                                     std::size_t /*alignment*/) noexcept {
  managed_memory().deallocate(device_, stream.get(), pointer, bytes);
}

void managed_resource::do_deallocate_sync(void* pointer, std::size_t bytes,
                                          std::size_t /*alignment*/) noexcept {
  managed_memory().deallocate(device_, nullptr, pointer, bytes);
}

}  // namespace millpond
