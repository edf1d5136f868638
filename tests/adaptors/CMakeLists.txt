millpond_add_test(adaptors_test LIBRARIES millpond_test_blocks SOURCES
  ../pool/fixture.cpp
  default_resource_test.cpp
  forwarding_test.cpp
  limit_test.cpp
  out_of_memory_test.cpp
  prefetch_test.cpp
  statistics_test.cpp
  statistics_thread_test.cpp
  tracking_test.cpp)
# Gives the functions in a stack trace their names.
set_target_properties(adaptors_test PROPERTIES ENABLE_EXPORTS ON)

add_library(millpond_test_installer OBJECT plug_in.cpp)
millpond_target_defaults(millpond_test_installer)
target_link_libraries(millpond_test_installer PUBLIC millpond)
set_target_properties(millpond_test_installer PROPERTIES
  POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
foreach(which first second)
  set(plug_in millpond_test_${which}_installer)
  add_library(${plug_in} MODULE)
  millpond_target_defaults(${plug_in})
  target_link_libraries(${plug_in} PRIVATE millpond_test_installer)
  target_link_options(${plug_in} PRIVATE LINKER:--exclude-libs,ALL)
  string(TOUPPER ${which} macro)
  target_compile_definitions(adaptors_test PRIVATE
    MILLPOND_${macro}_PLUG_IN="$<TARGET_FILE:${plug_in}>")
  add_dependencies(adaptors_test ${plug_in})
endforeach()

if(MILLPOND_BUILD_GPU_TESTS AND millpond_has_nvcc)
  millpond_add_test(adaptors_gpu_test GPU LIBRARIES CUDA::cudart_static SOURCES gpu_test.cpp)
endif()
