# millpond_add_example(FILE)
#
# Builds bin/example_NAME from NAME.cpp or NAME.cu, and runs it as the test example.NAME.
# A .cpp file launches no kernel and runs on the simulator. A .cu file runs under the label "gpu",
# and exits with 77, which skips it, where there is no GPU.
function(millpond_add_example file)
  cmake_path(GET file STEM name)
  cmake_path(GET file EXTENSION extension)
  if(extension STREQUAL ".cu" AND NOT (MILLPOND_BUILD_GPU_TESTS AND millpond_has_nvcc))
    return()
  endif()

  set(target example_${name})
  add_executable(${target} ${file})
  millpond_target_defaults(${target})
  # Users copy these into projects that have only the language level of millpond::millpond.
  set_target_properties(${target} PROPERTIES COMPILE_FEATURES "" CXX_STANDARD 17 CUDA_STANDARD 17)
  target_link_libraries(${target} PRIVATE millpond::millpond Threads::Threads)
  add_test(NAME example.${name} COMMAND ${target})
  set_tests_properties(example.${name} PROPERTIES TIMEOUT 300)

  if(extension STREQUAL ".cu")
    target_link_libraries(${target} PRIVATE CUDA::cudart_static)
    # One pass over Thrust instead of one for each architecture.
    set_target_properties(${target} PROPERTIES CUDA_ARCHITECTURES 75-virtual)
    add_dependencies(gpu_tests ${target})
    set_tests_properties(example.${name} PROPERTIES LABELS gpu RESOURCE_LOCK gpu
      SKIP_RETURN_CODE 77 ENVIRONMENT_MODIFICATION MILLPOND_DRIVER=unset:)
  else()
    add_dependencies(${target} millpond_simulator)
    set_tests_properties(example.${name} PROPERTIES ENVIRONMENT MILLPOND_DRIVER=simulated)
  endif()
endfunction()

millpond_add_example(statistics.cpp)
millpond_add_example(pinned_staging.cu)
millpond_add_example(containers.cpp)
millpond_add_example(growing_sort.cu)
