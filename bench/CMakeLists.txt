# One program for each library, since RMM and the toolkit bring different versions of CCCL, and so
# that a crash costs one peer's figures. A peer that isn't found is left out; run.py names it.
set(MILLPOND_BENCH_RMM_DIR "" CACHE PATH "The folder that holds the Python package librmm")
set(MILLPOND_BENCH_TORCH_DIR "" CACHE PATH "The folder of the Python package torch")

find_package(CUDAToolkit QUIET)
if(NOT TARGET CUDA::cudart)
  message(FATAL_ERROR "The benchmark needs the CUDA toolkit. Set CUDAToolkit_ROOT to its folder.")
endif()

add_library(millpond_bench_harness STATIC
  harness/churn.cpp harness/machine.cpp harness/runner.cpp harness/timing.cpp harness/traces.cpp)
millpond_target_defaults(millpond_bench_harness)
target_include_directories(millpond_bench_harness PUBLIC . ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(millpond_bench_harness PUBLIC
  millpond_trace nlohmann_json::nlohmann_json CUDA::cudart Threads::Threads)

add_library(millpond_bench_by_runtime OBJECT harness/device_by_runtime.cpp)
millpond_target_defaults(millpond_bench_by_runtime)
target_link_libraries(millpond_bench_by_runtime PRIVATE millpond_bench_harness)

add_executable(millpond_bench_millpond peers/millpond.cpp harness/device_by_millpond.cpp)
millpond_target_defaults(millpond_bench_millpond)
target_link_libraries(millpond_bench_millpond PRIVATE millpond_bench_harness millpond)

function(millpond_add_peer name)
  cmake_parse_arguments(PARSE_ARGV 1 peer "" "" "INCLUDE;LINK")
  add_executable(millpond_bench_${name} peers/${name}.cpp)
  millpond_target_defaults(millpond_bench_${name})
  target_include_directories(millpond_bench_${name} SYSTEM BEFORE PRIVATE ${peer_INCLUDE})
  target_link_libraries(millpond_bench_${name} PRIVATE
    millpond_bench_by_runtime millpond_bench_harness ${peer_LINK})
endfunction()

millpond_add_peer(async)

find_path(MILLPOND_BENCH_CUB_DIR cub/util_allocator.cuh
  HINTS ${CUDAToolkit_INCLUDE_DIRS} PATH_SUFFIXES cccl)
if(MILLPOND_BENCH_CUB_DIR)
  millpond_add_peer(cub INCLUDE ${MILLPOND_BENCH_CUB_DIR})
endif()

# The two packages' own CMake files want a newer CMake, or a CUDA compiler.
set(rmm ${MILLPOND_BENCH_RMM_DIR}/librmm)
set(logger ${MILLPOND_BENCH_RMM_DIR}/rapids_logger)
if(EXISTS ${rmm}/lib64/librmm.so)
  millpond_add_peer(rmm
    INCLUDE ${rmm}/include/rapids ${rmm}/include ${logger}/include
    LINK ${rmm}/lib64/librmm.so ${logger}/lib64/librapids_logger.so)
  # librmm.so can't find the logger by itself, so the program has to load it.
  target_link_options(millpond_bench_rmm PRIVATE LINKER:--no-as-needed)
endif()

set(torch ${MILLPOND_BENCH_TORCH_DIR})
if(EXISTS ${torch}/lib/libc10_cuda.so)
  millpond_add_peer(pytorch
    INCLUDE ${torch}/include
    LINK ${torch}/lib/libc10_cuda.so ${torch}/lib/libc10.so)
endif()
