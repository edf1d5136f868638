add_library(millpond_test_nvtx_tool SHARED nvtx_tool.cpp)
millpond_target_defaults(millpond_test_nvtx_tool)
target_include_directories(millpond_test_nvtx_tool SYSTEM PRIVATE ${millpond_nvtx_dir})

millpond_add_test(check_test LIBRARIES millpond_test_blocks millpond_test_nvtx_tool SOURCES
  annotation_test.cpp
  finding_test.cpp
  promise_test.cpp)
target_compile_definitions(check_test PRIVATE
  MILLPOND_NVTX_TOOL="$<TARGET_FILE:millpond_test_nvtx_tool>")
target_compile_options(check_test PRIVATE -Og)
set_target_properties(check_test PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)

if(MILLPOND_BUILD_GPU_TESTS AND millpond_has_nvcc)
  millpond_add_test(check_gpu_test GPU SOURCES gpu_test.cpp poke.cu ../gpu/harness.cpp
    LIBRARIES millpond_test_kernels)
  target_compile_options(check_gpu_test PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-Og>)
  set_source_files_properties(poke.cu PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
endif()
