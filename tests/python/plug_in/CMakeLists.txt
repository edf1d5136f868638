cmake_minimum_required(VERSION 3.22)
project(plug_in LANGUAGES CXX)

find_package(millpond REQUIRED)

add_library(plug_in MODULE plug_in.cpp)
target_compile_features(plug_in PRIVATE cxx_std_20)
target_include_directories(plug_in PRIVATE ../../../simulator/include)
target_link_libraries(plug_in PRIVATE
  millpond::millpond $<TARGET_FILE_DIR:millpond::millpond>/libmillpond_simulator.so)
