#pragma once

#include <memory>
#include <string>
#include <unordered_set>
#include <utility>
#include <vector>

#include <c10/cuda/CUDACachingAllocator.h>

namespace millpond::torch {

namespace api = c10::cuda::CUDACachingAllocator;
using c10::DeviceIndex;
using c10::MempoolId_t;

/// Passes every call of PyTorch's allocator interface on to its native allocator. What differs
/// between PyTorch's versions is here, or marked by `MILLPOND_TORCH_VERSION`.
class forwarding_allocator : public api::CUDAAllocator {
 public:
  explicit forwarding_allocator(api::CUDAAllocator& native) : native_{native} {}

  c10::DataPtr allocate(size_t bytes) override { return native_.allocate(bytes); }
  [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override { return native_.raw_deleter(); }
  void copy_data(void* target, const void* source, size_t bytes) const override {
    native_.copy_data(target, source, bytes);
  }
  void* raw_alloc(size_t bytes) override { return native_.raw_alloc(bytes); }
  void* raw_alloc_with_stream(size_t bytes, cudaStream_t stream) override {
    return native_.raw_alloc_with_stream(bytes, stream);
  }
  void raw_delete(void* pointer) override { native_.raw_delete(pointer); }
  using api::CUDAAllocator::recordStream;
  void recordStream(const c10::DataPtr& data, c10::cuda::CUDAStream stream) override {
    native_.recordStream(data, stream);
  }

  std::string name() override { return native_.name(); }
  void init(int devices) override { native_.init(devices); }
  bool initialized() override { return native_.initialized(); }
  void enable(bool on) override { native_.enable(on); }
  [[nodiscard]] bool isEnabled() const override { return native_.isEnabled(); }
  void emptyCache(MempoolId_t pool) override { native_.emptyCache(pool); }
  double getMemoryFraction(DeviceIndex device) override {
    return native_.getMemoryFraction(device);
  }
  void setMemoryFraction(double fraction, DeviceIndex device) override {
    native_.setMemoryFraction(fraction, device);
  }

  std::pair<size_t, size_t> getMemoryInfo(DeviceIndex device) override {
    return native_.getMemoryInfo(device);
  }
  api::DeviceStats getDeviceStats(DeviceIndex device) override {
    return native_.getDeviceStats(device);
  }
  void resetAccumulatedStats(DeviceIndex device) override { native_.resetAccumulatedStats(device); }
  void resetPeakStats(DeviceIndex device) override { native_.resetPeakStats(device); }
  void cacheInfo(DeviceIndex device, size_t* largest) override {
    native_.cacheInfo(device, largest);
  }
  std::vector<api::StreamSegmentSize> getExpandableSegmentSizes(DeviceIndex device) override {
    return native_.getExpandableSegmentSizes(device);
  }

  void createOrIncrefPool(DeviceIndex device, MempoolId_t pool,
                          std::shared_ptr<api::CUDAAllocator> source) override {
    native_.createOrIncrefPool(device, pool, std::move(source));
  }
  void beginAllocateToPool(DeviceIndex device, MempoolId_t pool,
                           std::function<bool(cudaStream_t)> filter) override {
    native_.beginAllocateToPool(device, pool, std::move(filter));
  }
  void endAllocateToPool(DeviceIndex device, MempoolId_t pool) override {
    native_.endAllocateToPool(device, pool);
  }
  void releasePool(DeviceIndex device, MempoolId_t pool) override {
    native_.releasePool(device, pool);
  }
  int getPoolUseCount(DeviceIndex device, MempoolId_t pool) override {
    return native_.getPoolUseCount(device, pool);
  }
  void setUseOnOOM(DeviceIndex device, MempoolId_t pool, bool on) override {
    native_.setUseOnOOM(device, pool, on);
  }
  void setNoSplit(DeviceIndex device, MempoolId_t pool) override {
    native_.setNoSplit(device, pool);
  }
  bool checkPoolLiveAllocations(DeviceIndex device, MempoolId_t pool,
                                const std::unordered_set<void*>& expected) override {
    return native_.checkPoolLiveAllocations(device, pool, expected);
  }
  std::shared_ptr<api::AllocatorState> getCheckpointState(DeviceIndex device,
                                                          MempoolId_t pool) override {
    return native_.getCheckpointState(device, pool);
  }
  api::CheckpointDelta setCheckpointPoolState(DeviceIndex device,
                                              std::shared_ptr<api::AllocatorState> state) override {
    return native_.setCheckpointPoolState(device, std::move(state));
  }

  void* getBaseAllocation(void* pointer, size_t* bytes) override {
    return native_.getBaseAllocation(pointer, bytes);
  }
  api::ShareableHandle shareIpcHandle(void* pointer) override {
    return native_.shareIpcHandle(pointer);
  }
  std::shared_ptr<void> getIpcDevPtr(std::string handle) override {
    return native_.getIpcDevPtr(std::move(handle));
  }
  void enablePeerAccess(DeviceIndex user, DeviceIndex owner) override {
    native_.enablePeerAccess(user, owner);
  }
  cudaError_t memcpyAsync(void* target, int target_device, const void* source, int source_device,
                          size_t bytes, cudaStream_t stream, bool are_peers) override {
    return native_.memcpyAsync(target, target_device, source, source_device, bytes, stream,
                               are_peers);
  }

  api::SnapshotInfo snapshot(MempoolId_t pool, bool with_traces) override {
    return native_.snapshot(pool, with_traces);
  }
  bool isHistoryEnabled() override { return native_.isHistoryEnabled(); }
  void recordHistory(bool on, api::CreateContextFn gather, size_t most_entries,
                     api::RecordContext when, bool clear,
                     const std::vector<std::string>& skipped) override {
    native_.recordHistory(on, gather, most_entries, when, clear, skipped);
  }
  void recordAnnotation(const std::vector<std::pair<std::string, std::string>>& notes) override {
    native_.recordAnnotation(notes);
  }
  void pushCompileContext(std::string& text) override { native_.pushCompileContext(text); }
  void popCompileContext() override { native_.popCompileContext(); }
  void setUserMetadata(const std::string& text) override { native_.setUserMetadata(text); }
  std::string getUserMetadata() override { return native_.getUserMetadata(); }
  void attachOutOfMemoryObserver(api::OutOfMemoryObserver observer) override {
    native_.attachOutOfMemoryObserver(std::move(observer));
  }
  void attachAllocatorTraceTracker(api::AllocatorTraceTracker tracker) override {
    native_.attachAllocatorTraceTracker(std::move(tracker));
  }

#if MILLPOND_TORCH_VERSION >= 212
  void attachOomRejectionObserver(api::OomRejectionObserver observer) override {
    native_.attachOomRejectionObserver(std::move(observer));
  }
  std::shared_ptr<c10::GatheredContext> getContextForPointer(const void* pointer) override {
    return native_.getContextForPointer(pointer);
  }
#endif
#if MILLPOND_TORCH_VERSION >= 213
  void markCaptureBegin(DeviceIndex device) override { native_.markCaptureBegin(device); }
  void markCaptureEnd(DeviceIndex device) override { native_.markCaptureEnd(device); }
#endif
#if MILLPOND_TORCH_VERSION >= 214
  bool supportsUserMetadata() override { return native_.supportsUserMetadata(); }
  void annotateMemory(const void* pointer, const std::string& text) override {
    native_.annotateMemory(pointer, text);
  }
#endif
#if MILLPOND_TORCH_VERSION >= 216
  bool isCaptureContext(DeviceIndex device) override { return native_.isCaptureContext(device); }
#endif

 private:
  api::CUDAAllocator& native_;
};

}  // namespace millpond::torch
