# Enables the CUDA language where a toolkit has nvcc, and says so in millpond_has_nvcc. Only the GPU
# tests, the examples and the benchmark have kernels.

set(millpond_has_nvcc OFF)
if(CUDAToolkit_FOUND AND CUDAToolkit_NVCC_EXECUTABLE)
  if(NOT DEFINED CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
    # An nvcc that rejects the host's compiler must not stop the tests that need no GPU.
    set(ENV{CUDACXX} ${CUDAToolkit_NVCC_EXECUTABLE})
    include(CheckLanguage)
    check_language(CUDA)
    unset(ENV{CUDACXX})
  endif()
  if(CMAKE_CUDA_COMPILER OR DEFINED ENV{CUDACXX})
    if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
      # Machine code for Hopper, and PTX that the driver compiles for any GPU since Turing. "native"
      # would fail on a machine that builds for another.
      set(CMAKE_CUDA_ARCHITECTURES "90-real;75-virtual" CACHE STRING "CUDA architectures")
    endif()
    enable_language(CUDA)
    set(millpond_has_nvcc ON)
  endif()
endif()
