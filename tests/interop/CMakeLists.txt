# Each program has one version of CCCL.

if(MILLPOND_SANITIZE)
  return()
endif()

millpond_add_test(nanovdb_test SOURCES nanovdb_test.cpp)

if(NOT CUDAToolkit_FOUND OR CUDAToolkit_VERSION VERSION_LESS 13)
  message(STATUS "No CUDA toolkit 13.0 or later: the tests with CCCL and RMM are left out")
  return()
endif()

# Defines millpond_cccl_<age>. `release` is 1000 x major + minor.
function(millpond_import_cccl age release)
  millpond_fetch_peer(folder cccl-${age})
  if(folder)
    add_library(millpond_cccl_${age} INTERFACE)
    # nvcc searches system folders only after the toolkit's own CCCL.
    target_include_directories(millpond_cccl_${age} INTERFACE ${folder}/nvidia/cu13/include/cccl)
    target_compile_definitions(millpond_cccl_${age} INTERFACE MILLPOND_EXPECTED_CCCL=${release})
  endif()
endfunction()
millpond_import_cccl(oldest 3000)
millpond_import_cccl(newest 3005)

foreach(age oldest newest)
  if(TARGET millpond_cccl_${age})
    millpond_add_test(cccl_${age}_test SOURCES cccl_test.cpp
      LIBRARIES millpond_cccl_${age} CUDA::cudart_static PREFIX ${age}_)
  endif()
endforeach()

if(NOT MILLPOND_BUILD_GPU_TESTS OR NOT millpond_has_nvcc)
  return()
endif()

if(TARGET millpond_cccl_newest)
  millpond_add_test(cccl_gpu_test GPU SOURCES cccl_gpu_test.cu
    LIBRARIES millpond_cccl_newest CUDA::cudart_static)
  target_compile_features(cccl_gpu_test PRIVATE cuda_std_17)
  # One pass over CUB instead of one for each architecture: the driver compiles the few kernels.
  set_target_properties(cccl_gpu_test PROPERTIES
    CUDA_ARCHITECTURES 75-virtual DISABLE_PRECOMPILE_HEADERS ON)
endif()

millpond_fetch_peer(rmm_folder rmm)
if(rmm_folder)
  millpond_import_rmm(${rmm_folder})
  millpond_add_test(rmm_test GPU SOURCES rmm_test.cpp LIBRARIES millpond_rmm CUDA::cudart_static)
  set_target_properties(rmm_test PROPERTIES BUILD_RPATH "$ORIGIN/../lib")
endif()
