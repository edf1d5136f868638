add_executable(millpond_cli
  console.cpp
  info.cpp
  main.cpp
  player.cpp
  replay.cpp
  replay_report.cpp)
millpond_target_defaults(millpond_cli)
target_link_libraries(millpond_cli PRIVATE
  millpond millpond_simulator millpond_trace CLI11::CLI11 nlohmann_json::nlohmann_json)
set_target_properties(millpond_cli PROPERTIES OUTPUT_NAME millpond)
