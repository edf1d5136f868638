if(NOT TARGET millpond_cli)
  return()
endif()

millpond_add_test(cli_test
  SOURCES command.cpp command_test.cpp
  LIBRARIES nlohmann_json::nlohmann_json)
add_dependencies(cli_test millpond_cli)
# Not target-wide, so that the shared precompiled header still matches.
set_source_files_properties(command.cpp PROPERTIES COMPILE_DEFINITIONS
  "MILLPOND_COMMAND=\"$<TARGET_FILE:millpond_cli>\";MILLPOND_DEMO_TRACE=\"${PROJECT_SOURCE_DIR}/examples/traces/table_streams.csv\"")
