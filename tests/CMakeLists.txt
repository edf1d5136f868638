include(GoogleTest)

# millpond_add_test(NAME SOURCES file... [LIBRARIES target...] [GPU])
#
# Builds a GoogleTest program that links the library; ctest runs each of its tests in a process of
# its own. They run on the simulator, or with GPU on the real driver and under the label "gpu".
function(millpond_add_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "GPU" "" "SOURCES;LIBRARIES")
  add_executable(${name} ${arg_SOURCES})
  millpond_target_defaults(${name})
  target_include_directories(${name} PRIVATE
    ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/tests)
  target_link_libraries(${name} PRIVATE ${arg_LIBRARIES} $<TARGET_NAME_IF_EXISTS:millpond>
    millpond_cuda_headers GTest::gmock GTest::gtest_main Threads::Threads ${CMAKE_DL_LIBS})
  if(arg_GPU)
    set(properties LABELS gpu RESOURCE_LOCK gpu ENVIRONMENT_MODIFICATION MILLPOND_DRIVER=unset:)
  else()
    set(properties ENVIRONMENT MILLPOND_DRIVER=simulated)
    if(TARGET millpond_simulator)
      add_dependencies(${name} millpond_simulator)
    endif()
  endif()
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
    PROPERTIES TIMEOUT 300 ${properties})
endfunction()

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
