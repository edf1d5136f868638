# The tests are compiled once. Each program names them after its driver.
add_library(millpond_conformance OBJECT promises_test.cpp subjects.cpp)
millpond_target_defaults(millpond_conformance)
target_link_libraries(millpond_conformance PUBLIC
  millpond millpond_test_support millpond_test_main)
target_precompile_headers(millpond_conformance REUSE_FROM millpond_test_main)

millpond_add_test(conformance_test SOURCES instances.cpp LIBRARIES millpond_conformance)
millpond_add_test(conformance_gpu_test SOURCES instances.cpp LIBRARIES millpond_conformance GPU)
target_compile_definitions(conformance_test PRIVATE MILLPOND_SUITE=simulated)
target_compile_definitions(conformance_gpu_test PRIVATE MILLPOND_SUITE=real)
# clang-tidy checks a file once per command.
set_target_properties(conformance_gpu_test PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
