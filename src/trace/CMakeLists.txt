add_library(millpond_trace STATIC
  block_reader.cpp
  cells.cpp
  line_reader.cpp
  log_reader.cpp
  printable.cpp
  row_splitter.cpp
  script.cpp
  text_input.cpp)
millpond_target_defaults(millpond_trace)
target_compile_features(millpond_trace PUBLIC cxx_std_20)
target_include_directories(millpond_trace PUBLIC ${PROJECT_SOURCE_DIR}/src)
set_target_properties(millpond_trace PROPERTIES POSITION_INDEPENDENT_CODE ON)
