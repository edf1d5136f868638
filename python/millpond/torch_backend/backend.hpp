#pragma once

#include <array>
#include <atomic>
#include <bitset>
#include <map>
#include <mutex>
#include <optional>
#include <thread>
#include <unordered_map>

#include <c10/core/impl/GPUTrace.h>
#include <c10/util/flat_hash_map.h>

#include <millpond/device_pool.hpp>
#include <millpond/stream.hpp>

#include "figures.hpp"
#include "history.hpp"
#include "private_pools.hpp"

namespace millpond::torch {

/// PyTorch's CUDA allocator, over each device's default resource. There is one, which never dies.
///
/// No resource, and nothing of the native allocator, is called under `mutex_`: both can come back
/// here to free a tensor.
class backend final : public forwarding_allocator {
 public:
  /// Throws where it is too late, or PyTorch is set up in a way that it can't serve.
  static void install();
  /// Null until then.
  static backend* instance() noexcept { return installed; }

  /// Gives the resources back what PyTorch no longer needs, and says whether there was any. It
  /// waits for the device, and does nothing where a capture may be under way.
  bool release_idle();

  // blocks.cpp
  c10::DataPtr allocate(size_t bytes) override;
  void* raw_alloc(size_t bytes) override;
  void* raw_alloc_with_stream(size_t bytes, cudaStream_t stream) override;
  void raw_delete(void* pointer) override;
  [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override { return &delete_block; }
  using forwarding_allocator::recordStream;
  void recordStream(const c10::DataPtr& data, c10::cuda::CUDAStream stream) override;
  api::CheckpointDelta setCheckpointPoolState(DeviceIndex device,
                                              std::shared_ptr<api::AllocatorState> state) override;
  void* getBaseAllocation(void* pointer, size_t* bytes) override;
  api::ShareableHandle shareIpcHandle(void* pointer) override;

  // devices.cpp
  std::string name() override { return "millpond"; }
  void enable(bool on) override;
  void emptyCache(MempoolId_t pool) override;
  void setMemoryFraction(double fraction, DeviceIndex device) override;
  void enablePeerAccess(DeviceIndex user, DeviceIndex owner) override;
  cudaError_t memcpyAsync(void* target, int target_device, const void* source, int source_device,
                          size_t bytes, cudaStream_t stream, bool are_peers) override;
  void setUseOnOOM(DeviceIndex device, MempoolId_t pool, bool on) override;
  void createOrIncrefPool(DeviceIndex device, MempoolId_t pool,
                          std::shared_ptr<api::CUDAAllocator> source) override {
    pools_.retain(device, pool, std::move(source));
  }
  void releasePool(DeviceIndex device, MempoolId_t pool) override {
    if (!detail::is_shut_down()) native_.releasePool(device, pool);
  }

  // captures.cpp
  void beginAllocateToPool(DeviceIndex device, MempoolId_t pool,
                           private_pools::filter accepts) override;
  void endAllocateToPool(DeviceIndex device, MempoolId_t pool) override;

  // reports.cpp
  api::DeviceStats getDeviceStats(DeviceIndex device) override;
  void resetAccumulatedStats(DeviceIndex device) override;
  void resetPeakStats(DeviceIndex device) override;
  void cacheInfo(DeviceIndex device, size_t* largest) override;
  api::SnapshotInfo snapshot(MempoolId_t pool, bool with_traces) override;
  void recordHistory(bool on, api::CreateContextFn gather, size_t most_entries,
                     api::RecordContext when, bool clear,
                     const std::vector<std::string>& skipped) override;
  void pushCompileContext(std::string& text) override;
  void popCompileContext() override;
  void attachOutOfMemoryObserver(api::OutOfMemoryObserver observer) override;
  void attachAllocatorTraceTracker(api::AllocatorTraceTracker tracker) override;
#if MILLPOND_TORCH_VERSION >= 212
  context getContextForPointer(const void* pointer) override;
#endif
#if MILLPOND_TORCH_VERSION >= 214
  void annotateMemory(const void* pointer, const std::string& text) override;
#endif

 private:
  /// Loops go up to it, since counting the devices starts CUDA.
  static constexpr DeviceIndex most_devices = C10_COMPILE_TIME_MAX_GPUS;

  struct block : lease {
    /// As PyTorch counts it.
    [[nodiscard]] std::size_t size() const noexcept { return rounded(requested); }

    std::size_t requested = 0;
    cudaStream_t stream = nullptr;
    /// Set where the stream is not one of PyTorch's own, and so may be destroyed before the free.
    /// The inner one is empty where it was capturing.
    std::optional<std::optional<std::uint64_t>> external_id;
    context made_at;
    /// Streams from `record_stream` that no pool could be told of yet.
    std::vector<c10::cuda::CUDAStream> other_users;
    /// Whether `record_stream` has named any other stream, and an external one.
    bool is_shared = false;
    bool has_external_user = false;
    /// `captures_begun_` when it was made.
    std::uint64_t captures_before = 0;
  };

  struct device_state {
    std::atomic<bool> used{false};
    /// Sizes then reach the pool unrounded, so that its guard bytes touch the tensor.
    std::atomic<bool> is_checked{false};
    std::atomic<bool> has_private_blocks{false};
    /// Whether the pool needs a limit or peers.
    std::atomic<bool> has_settings{false};
    /// Takes over the order of an external stream that may die before a stranded block goes back.
    std::optional<millpond::stream> relay;
    std::once_flag relay_made;

    // The rest is under `mutex_`.
    figures counts;
    /// Freed blocks of external streams, by the stream's id. They wait for the next call that is
    /// given the stream, or for the device to be idle.
    std::unordered_map<std::optional<std::uint64_t>, std::vector<lease>> stranded;
    std::optional<std::size_t> limit;
    std::bitset<most_devices> peers;
    /// Rises when either of those two changes.
    std::uint64_t version = 1;
    /// The pool that was last given them, which version, and its limits before and after.
    std::optional<device_pool> set_up;
    std::uint64_t applied = 0;
    std::optional<std::size_t> own_limit;
    std::optional<std::size_t> limit_given;
  };

  explicit backend(api::CUDAAllocator& native)
      : forwarding_allocator{native}, native_{native}, pools_{native} {}

  // blocks.cpp
  static void delete_block(void* pointer);
  void* allocate_block(DeviceIndex device, size_t bytes, cudaStream_t stream, bool is_external);
  void* allocate_privately(DeviceIndex device, size_t bytes, cudaStream_t stream);
  /// With `is_idle`, a block that needs no stream order.
  lease take(DeviceIndex device, size_t bytes, cudaStream_t stream, bool is_idle = false);
  void give_back(block& freed);
  void strand(block& freed);
  void give_back_stranded(DeviceIndex device, std::uint64_t id, cudaStream_t stream);
  std::optional<block> look_up(const void* pointer);

  // captures.cpp
  /// Takes the block if its free must wait for the end of a capture.
  bool postpone(block& freed);
  void give_back_postponed();
  void await_frees() const;

  // devices.cpp
  any_resource<> resource_of(DeviceIndex device);
  void start(DeviceIndex device);
  void apply_settings(DeviceIndex device, const any_resource<>& resource);
  bool release_idle(DeviceIndex device, bool also_trim);
  void trim(DeviceIndex device);
  /// Empty for a device that PyTorch hasn't used, since a pool would start its context.
  std::optional<device_pool> pool_of(DeviceIndex device);

  // reports.cpp
  void absorb_private_figures(DeviceIndex device);
  detail::page_counters pages_of(DeviceIndex device);
  /// Whether a history, the profiler or PyTorch's sanitizer wants to hear of blocks.
  [[nodiscard]] bool is_watched() const noexcept {
    return history_.is_wanted() || c10::memoryProfilingEnabled() ||
           c10::impl::GPUTrace::get_trace() != nullptr;
  }
  void announce(const block& subject, bool is_new, const context& where);
  [[noreturn]] void fail(DeviceIndex device, size_t bytes, cudaStream_t stream,
                         const std::exception& cause);

  static inline std::atomic<backend*> installed{nullptr};

  api::CUDAAllocator& native_;
  private_pools pools_;
  history history_;

  /// A free counts itself and then reads the flag; a capture sets the flag and then reads the
  /// count.
  std::atomic<unsigned> frees_under_way_{0};
  std::atomic<bool> has_captures_{false};

  std::mutex mutex_;
  /// Those of PyTorch's graphs, from just before they begin until just after they end.
  std::map<std::pair<DeviceIndex, MempoolId_t>, std::thread::id> captures_;
  std::uint64_t captures_begun_ = 0;
  std::vector<block> postponed_;
  ska::flat_hash_map<const void*, block> blocks_;
  std::array<device_state, most_devices> devices_;
  std::vector<api::OutOfMemoryObserver> observers_;
};

}  // namespace millpond::torch
