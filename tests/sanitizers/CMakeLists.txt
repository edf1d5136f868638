# Runs the model test under each sanitizer. The library and the simulator must be instrumented too,
# so each sanitizer gets a build of its own, of those three targets alone.

if(MILLPOND_SANITIZE)
  return()
endif()

# ThreadSanitizer's shadow memory collides with the widest address randomisation of recent kernels,
# and older AddressSanitizers' does too. A container may forbid turning it off.
execute_process(COMMAND setarch --addr-no-randomize true RESULT_VARIABLE status
  OUTPUT_QUIET ERROR_QUIET)
if(status EQUAL 0)
  set(launcher setarch --addr-no-randomize)
endif()

# A seed takes ten times as long under a sanitizer.
set(environment MILLPOND_DRIVER=simulated MILLPOND_MODEL_SEEDS=2 TSAN_OPTIONS=halt_on_error=1
  UBSAN_OPTIONS=print_stacktrace=1)

set(flags "-Og -g1")
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # The same checks as calls, which compile much faster than inline ones.
  string(APPEND flags " --param=asan-instrumentation-with-call-threshold=0")
endif()

foreach(sanitizer thread address)
  set(name ${sanitizer}_sanitizer)
  set(folder ${CMAKE_CURRENT_BINARY_DIR}/${sanitizer})
  add_test(NAME ${name}.builds
    COMMAND ${CMAKE_CTEST_COMMAND} --build-and-test ${PROJECT_SOURCE_DIR} ${folder}
      ${millpond_nested_build} --build-target model_test
      --build-options ${millpond_nested_options}
        -DCMAKE_BUILD_TYPE=Sanitize "-DCMAKE_CXX_FLAGS_SANITIZE=${flags}"
        -DMILLPOND_SANITIZE=${sanitizer} -DMILLPOND_WERROR=${MILLPOND_WERROR}
        -DMILLPOND_BUILD_CLI=OFF -DMILLPOND_BUILD_GPU_TESTS=OFF -DMILLPOND_INSTALL=OFF)
  add_test(NAME ${name}.passes_the_model_test COMMAND ${launcher} ${folder}/bin/model_test)

  set_tests_properties(${name}.builds PROPERTIES
    LABELS sanitizer FIXTURES_SETUP ${name} COST 100 TIMEOUT 1200)
  set_tests_properties(${name}.passes_the_model_test PROPERTIES
    LABELS sanitizer FIXTURES_REQUIRED ${name} COST 90 TIMEOUT 600 ENVIRONMENT "${environment}")
endforeach()
