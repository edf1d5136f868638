# One source against both drivers, so that the simulator can't drift from the real one.
millpond_add_test(driver_test SOURCES behaviour_test.cpp LIBRARIES millpond_test_support)
millpond_add_test(driver_gpu_test SOURCES behaviour_test.cpp LIBRARIES millpond_test_support GPU)
target_compile_definitions(driver_test PRIVATE MILLPOND_SUITE=simulated_driver)
target_compile_definitions(driver_gpu_test PRIVATE MILLPOND_SUITE=real_driver)
