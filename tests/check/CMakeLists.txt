add_library(millpond_test_nvtx_tool SHARED nvtx_tool.cpp)
millpond_target_defaults(millpond_test_nvtx_tool)
target_include_directories(millpond_test_nvtx_tool SYSTEM PRIVATE ${millpond_nvtx_dir})

millpond_add_test(check_test LIBRARIES millpond_test_blocks millpond_test_nvtx_tool SOURCES
  annotation_test.cpp
  finding_test.cpp
  promise_test.cpp)
target_compile_definitions(check_test PRIVATE
  MILLPOND_NVTX_TOOL="$<TARGET_FILE:millpond_test_nvtx_tool>")

if(MILLPOND_BUILD_GPU_TESTS AND millpond_has_nvcc)
  millpond_add_test(check_gpu_test GPU SOURCES gpu_test.cpp poke.cu LIBRARIES millpond_gpu_harness)
  set_source_files_properties(poke.cu PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
endif()
