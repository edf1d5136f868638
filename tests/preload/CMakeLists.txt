# The same tests on both drivers, each with and without the preloaded library.
millpond_add_test(preload_test LIBRARIES millpond_test_support
  SOURCES devices_test.cpp faithful_test.cpp lookup_test.cpp room_test.cpp)
target_compile_definitions(preload_test PRIVATE MILLPOND_SUITE=simulated_program)
add_dependencies(preload_test millpond_preload)
set(stand_in ${CMAKE_CURRENT_BINARY_DIR}/driver)
add_custom_command(TARGET preload_test POST_BUILD
  COMMAND ${CMAKE_COMMAND} -E make_directory ${stand_in}
  COMMAND ${CMAKE_COMMAND} -E create_symlink $<TARGET_FILE:millpond_simulator> ${stand_in}/libcuda.so.1)
set(preloaded ${CMAKE_COMMAND} -E env LD_PRELOAD=$<TARGET_FILE:millpond_preload>)
add_test(NAME preloaded.simulated_program COMMAND ${preloaded}
  MILLPOND_DRIVER=simulated LD_LIBRARY_PATH=${stand_in} $<TARGET_FILE:preload_test>)

if(MILLPOND_BUILD_GPU_TESTS AND millpond_has_nvcc)
  millpond_add_test(preload_gpu_test GPU PREFIX "real/"
    LIBRARIES millpond_test_support CUDA::cudart_static
    SOURCES faithful_test.cpp lookup_test.cpp room_test.cpp runtime_test.cpp)
  target_compile_definitions(preload_gpu_test PRIVATE MILLPOND_SUITE=real_program)
  add_dependencies(preload_gpu_test millpond_preload)
  add_test(NAME preloaded.real_program
    COMMAND ${preloaded} --unset=MILLPOND_DRIVER $<TARGET_FILE:preload_gpu_test>)
  set_tests_properties(preloaded.real_program PROPERTIES
    LABELS gpu RESOURCE_LOCK gpu SKIP_REGULAR_EXPRESSION "there is no GPU")
endif()
