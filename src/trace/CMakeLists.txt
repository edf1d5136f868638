set(pytorch_sources
  pytorch/annotations.cpp
  pytorch/call_stack.cpp
  pytorch/categories.cpp
  pytorch/history.cpp
  pytorch/history_reader.cpp
  pytorch/json_buffer.cpp
  pytorch/pickle.cpp
  pytorch/profile.cpp
  pytorch/profile_events.cpp
  pytorch/profile_pairing.cpp
  pytorch/profile_scopes.cpp
  pytorch/snapshot.cpp
  pytorch/snapshot_stacks.cpp)
add_library(millpond_trace STATIC
  ../support/printable.cpp
  block_reader.cpp
  byte_input.cpp
  categorised_log.cpp
  cells.cpp
  devices.cpp
  formats.cpp
  ledger.cpp
  line_reader.cpp
  log_reader.cpp
  region_list.cpp
  row_splitter.cpp
  script.cpp
  sleep_log.cpp
  steps.cpp
  summary.cpp
  text_input.cpp
  timeline.cpp
  trace_clock.cpp
  ${pytorch_sources})
millpond_target_defaults(millpond_trace)
target_compile_features(millpond_trace PUBLIC cxx_std_20)
target_include_directories(millpond_trace PUBLIC
  ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(millpond_trace PRIVATE ZLIB::ZLIB nlohmann_json::nlohmann_json)
# One unit also lets the compiler inline the reader's layers into each other. PyTorch's files have
# another, which would use up the compiler's budget for that.
set_target_properties(millpond_trace PROPERTIES
  POSITION_INDEPENDENT_CODE ON UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
get_target_property(trace_sources millpond_trace SOURCES)
set_source_files_properties(${trace_sources} PROPERTIES UNITY_GROUP logs)
set_source_files_properties(${pytorch_sources} PROPERTIES UNITY_GROUP pytorch)
