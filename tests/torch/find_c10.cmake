# Sets `result` to a folder with the c10 headers and libraries of the pinned PyTorch, or to "".
function(millpond_find_c10 result)
  set(pins ${PROJECT_SOURCE_DIR}/requirements/peers.txt)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${pins})
  file(STRINGS ${pins} line REGEX "^torch:")
  string(REGEX MATCH "[0-9][0-9.]+" version "${line}")
  set(folder ${MILLPOND_DEPS_DIR}/c10-${version})

  file(LOCK ${MILLPOND_DEPS_DIR} DIRECTORY GUARD FUNCTION)
  # The benchmark installs the whole package.
  foreach(present ${folder} ${MILLPOND_DEPS_DIR}/torch-${version}/torch)
    if(EXISTS ${present})
      set(${result} ${present} PARENT_SCOPE)
      return()
    endif()
  endforeach()
  set(${result} "" PARENT_SCOPE)
  if(NOT MILLPOND_FETCH_TORCH)
    return()
  endif()

  message(STATUS "Fetching torch-${version}")
  set(scratch ${folder}.partial)
  file(REMOVE_RECURSE ${scratch})
  execute_process(
    COMMAND python3 -m pip download --quiet --no-deps --no-cache-dir --only-binary=:all:
      --dest ${scratch} torch==${version}
    COMMAND_ERROR_IS_FATAL ANY)
  file(GLOB wheel ${scratch}/*.whl)
  file(ARCHIVE_EXTRACT INPUT ${wheel} DESTINATION ${scratch}
    PATTERNS torch/include/c10 torch/include/torch/headeronly torch/lib/libc10*.so)
  file(RENAME ${scratch}/torch ${folder})
  file(REMOVE_RECURSE ${scratch})
  set(${result} ${folder} PARENT_SCOPE)
endfunction()
