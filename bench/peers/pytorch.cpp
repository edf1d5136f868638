#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAFunctions.h>

#include <stdexcept>

#include "harness/loops.hpp"
#include "harness/runner.hpp"

namespace millpond::bench {
namespace {

namespace caching = c10::cuda::CUDACachingAllocator;

/// The process has one caching allocator, so a fresh one is that one with its cache emptied. It
/// reads its settings from the environment when the library is loaded.
template <bool Expandable>
class pytorch_cache {
 public:
  explicit pytorch_cache(const allocator_setup& /*setup*/) {
    if (c10::CachingAllocator::AcceleratorAllocatorConfig::use_expandable_segments() !=
        Expandable) {
      throw std::invalid_argument{"PYTORCH_CUDA_ALLOC_CONF doesn't match the variant"};
    }
    if (!allocator_->initialized()) allocator_->init(c10::cuda::device_count());
  }
  pytorch_cache(const pytorch_cache&) = delete;
  pytorch_cache& operator=(const pytorch_cache&) = delete;
  ~pytorch_cache() { allocator_->emptyCache(); }

  void* allocate(stream_handle stream, std::size_t bytes) {
    return allocator_->raw_alloc_with_stream(bytes, stream);
  }
  void deallocate(stream_handle /*stream*/, void* pointer, std::size_t /*bytes*/) {
    allocator_->raw_delete(pointer);
  }

 private:
  caching::CUDAAllocator* allocator_ = caching::get();
};

}  // namespace
}  // namespace millpond::bench

int main(int argc, char** argv) {
  using namespace millpond::bench;
  return run_jobs(argc, argv,
                  {{"default", make_subject<pytorch_cache<false>>},
                   {"expandable", make_subject<pytorch_cache<true>>}});
}
