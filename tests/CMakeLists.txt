include(GoogleTest)

# Test code is mostly assertions, which cost far more to optimise than to run.
string(REPLACE "-O3" "-O0" CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")
string(REPLACE "-O3" "-O0" CMAKE_CUDA_FLAGS_RELEASE "${CMAKE_CUDA_FLAGS_RELEASE}")

# One translation unit for each program instantiates GoogleTest's templates once, which halves the
# compile time.
set(CMAKE_UNITY_BUILD ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)

# Holds main() and the precompiled header that every test program shares.
add_library(millpond_test_main STATIC main.cpp)
millpond_target_defaults(millpond_test_main)
target_link_libraries(millpond_test_main PUBLIC GTest::gmock GTest::gtest Threads::Threads)
target_precompile_headers(millpond_test_main PRIVATE
  <gmock/gmock.h> <gtest/gtest.h> <chrono> <future> <random> <thread>)

# Builds every program that has tests labelled "gpu".
add_custom_target(gpu_tests)

# millpond_add_test(NAME SOURCES file... [LIBRARIES target...] [PREFIX text] [GPU])
#
# Builds a GoogleTest program that links the library; ctest runs each of its tests in a process of
# its own. They run on the simulator, or with GPU on the real driver and under the label "gpu".
# PREFIX goes before the tests' names, for a source that is built twice.
function(millpond_add_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "GPU" "PREFIX" "SOURCES;LIBRARIES")
  add_executable(${name} ${arg_SOURCES})
  millpond_target_defaults(${name})
  target_include_directories(${name} PRIVATE
    ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/tests)
  target_link_libraries(${name} PRIVATE ${arg_LIBRARIES} $<TARGET_NAME_IF_EXISTS:millpond>
    millpond_cuda_headers millpond_test_main ${CMAKE_DL_LIBS})
  target_precompile_headers(${name} REUSE_FROM millpond_test_main)
  if(arg_GPU)
    add_dependencies(gpu_tests ${name})
    set(properties LABELS gpu RESOURCE_LOCK gpu ENVIRONMENT_MODIFICATION MILLPOND_DRIVER=unset:)
  else()
    set(properties ENVIRONMENT MILLPOND_DRIVER=simulated)
    if(TARGET millpond_simulator)
      add_dependencies(${name} millpond_simulator)
    endif()
  endif()
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
    TEST_PREFIX "${arg_PREFIX}"
    PROPERTIES TIMEOUT 300 ${properties})
endfunction()

# What `ctest --build-and-test` needs for a second build with the same tools and downloads.
set(millpond_nested_build
  --build-generator ${CMAKE_GENERATOR} --build-makeprogram ${CMAKE_MAKE_PROGRAM} --build-noclean)
set(millpond_nested_options --no-warn-unused-cli -DMILLPOND_UNITY_BUILD=ON)
foreach(variable CMAKE_CXX_COMPILER CMAKE_CXX_COMPILER_LAUNCHER CUDAToolkit_ROOT
    CMAKE_DISABLE_FIND_PACKAGE_CUDAToolkit GTest_DIR nlohmann_json_DIR MILLPOND_DEPS_DIR)
  if(${variable})
    list(APPEND millpond_nested_options -D${variable}=${${variable}})
  endif()
endforeach()

# The other folders link what this one defines.
if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/support/CMakeLists.txt)
  add_subdirectory(support)
endif()
file(GLOB lists CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} */CMakeLists.txt)
list(REMOVE_ITEM lists support/CMakeLists.txt)
foreach(list IN LISTS lists)
  cmake_path(GET list PARENT_PATH folder)
  add_subdirectory(${folder})
endforeach()
