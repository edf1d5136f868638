#pragma once

#include <cuda_runtime_api.h>

namespace millpond::gpu {

/// A kernel that writes one byte.
cudaError_t launch_poke(cudaStream_t stream, char* target);

/// A kernel that stores `*source + 1` in `*target`.
cudaError_t launch_increment(cudaStream_t stream, const float* source, float* target);

}  // namespace millpond::gpu
