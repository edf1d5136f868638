// Apart from the device allocator's program, since it has to load all of PyTorch.

#include <ATen/core/CachingHostAllocator.h>
#include <c10/cuda/CUDAStream.h>

#include <stdexcept>

#include "harness/device.hpp"
#include "harness/pinned.hpp"

namespace millpond::bench {
namespace {

/// Makes the calls that a pinned tensor's non-blocking copy makes.
class host_cache final : public pinned_subject {
 public:
  host_cache() {
    if (allocator_ == nullptr) throw std::runtime_error{"PyTorch has no host allocator for CUDA"};
  }

  void* allocate(stream_handle /*stream*/, std::size_t bytes) override {
    block_ = allocator_->allocate(bytes);
    return block_.get();
  }
  void deallocate(stream_handle stream, void* pointer, std::size_t /*bytes*/) override {
    const auto user = c10::cuda::getStreamFromExternal(stream, device.value());
    if (!allocator_->record_event(pointer, block_.get_context(), user.unwrap())) {
      throw std::runtime_error{"PyTorch doesn't know the block"};
    }
    block_.clear();
  }
  [[nodiscard]] std::size_t pinned_bytes() const override {
    return static_cast<std::size_t>(allocator_->get_stats().allocated_bytes.current);
  }

 private:
  at::HostAllocator* allocator_ = at::getHostAllocator(at::kCUDA);
  at::DataPtr block_;
};

}  // namespace
}  // namespace millpond::bench

int main(int argc, char** argv) {
  using namespace millpond::bench;
  return run_jobs(argc, argv, {{"default", pinned_jobs(make_pinned<host_cache>)}});
}
