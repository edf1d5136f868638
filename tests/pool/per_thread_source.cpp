#define CUDA_API_PER_THREAD_DEFAULT_STREAM

#include "pool/per_thread_source.hpp"

namespace millpond::test {

stream_ref null_stream_of_per_thread_source() { return {}; }

}  // namespace millpond::test
