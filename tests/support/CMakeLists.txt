add_library(millpond_test_support STATIC driver.cpp)
millpond_target_defaults(millpond_test_support)
target_include_directories(millpond_test_support PUBLIC
  ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(millpond_test_support PUBLIC
  millpond_simulator millpond_cuda_headers Threads::Threads ${CMAKE_DL_LIBS})
