if(MILLPOND_SANITIZE)
  return()
endif()

find_program(MILLPOND_PYTHON python3)
find_program(MILLPOND_GXX g++)
find_program(MILLPOND_CLANGXX NAMES clang++ clang++-14)
set(arguments "")
foreach(compiler MILLPOND_GXX MILLPOND_CLANGXX)
  if(${compiler})
    list(APPEND arguments ${${compiler}})
  else()
    message(STATUS "${compiler} was not found: the headers are not checked with it")
  endif()
endforeach()
if(NOT MILLPOND_PYTHON OR NOT arguments)
  return()
endif()

if(CUDAToolkit_FOUND AND CUDAToolkit_NVCC_EXECUTABLE)
  list(APPEND arguments
    --nvcc ${CUDAToolkit_NVCC_EXECUTABLE} --toolkit ${CUDAToolkit_INCLUDE_DIRS})
  if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 13)
    millpond_fetch_peer(rmm_folder rmm)
  endif()
  if(rmm_folder)
    list(APPEND arguments --rmm ${rmm_folder})
  endif()
endif()

add_test(NAME headers.compile_alone_and_without_warnings
  COMMAND ${MILLPOND_PYTHON} ${PROJECT_SOURCE_DIR}/scripts/check_headers.py ${arguments})
set_tests_properties(headers.compile_alone_and_without_warnings PROPERTIES
  LABELS headers COST 70 TIMEOUT 1800)
