# The same sources against both drivers, so that the simulator can't drift from the real one.
set(sources behaviour_test.cpp memory_test.cpp)
millpond_add_test(driver_test SOURCES ${sources} LIBRARIES millpond_test_support)
millpond_add_test(driver_gpu_test SOURCES ${sources} LIBRARIES millpond_test_support GPU)
target_compile_definitions(driver_test PRIVATE MILLPOND_SUITE=simulated_driver)
target_compile_definitions(driver_gpu_test PRIVATE MILLPOND_SUITE=real_driver)

# One translation unit instantiates GoogleTest's templates once. The build for clang-tidy, which
# has no precompiled headers, needs a command for each file, and checks a file once per command.
if(CMAKE_DISABLE_PRECOMPILE_HEADERS)
  set_target_properties(driver_gpu_test PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
endif()
set_target_properties(driver_test driver_gpu_test PROPERTIES UNITY_BUILD ON)
