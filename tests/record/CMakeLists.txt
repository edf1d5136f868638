if(NOT TARGET millpond_cli)
  return()
endif()

millpond_add_test(record_test LIBRARIES millpond_trace SOURCES
  adaptor_test.cpp
  configuration_test.cpp
  process_test.cpp)
set_target_properties(record_test PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_compile_options(record_test PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
add_dependencies(record_test millpond_cli)
target_compile_definitions(record_test PRIVATE
  MILLPOND_COMMAND="$<TARGET_FILE:millpond_cli>"
  MILLPOND_VERSION_1_TRACE="${CMAKE_CURRENT_SOURCE_DIR}/version_1.csv")
