# Sets `result` to the folder that holds a line of requirements/peers.txt, or to "" if it can't be
# had. bench/programs.py uses the same folders.
function(millpond_fetch_peer result name)
  set(pins ${PROJECT_SOURCE_DIR}/requirements/peers.txt)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${pins})
  file(STRINGS ${pins} line REGEX "^${name}:")
  string(REGEX MATCHALL "[^ ]+==[^ ]+" packages "${line}")
  list(GET packages 0 first)
  string(REPLACE "==" "-" first ${first})
  set(folder ${MILLPOND_DEPS_DIR}/${first})
  set(${result} ${folder} PARENT_SCOPE)

  file(LOCK ${MILLPOND_DEPS_DIR} DIRECTORY GUARD FUNCTION)
  if(EXISTS ${folder})
    return()
  endif()

  message(STATUS "Fetching ${first}")
  set(scratch ${folder}.partial)
  file(REMOVE_RECURSE ${scratch})
  execute_process(
    COMMAND python3 -m pip install --quiet --no-deps --no-compile --only-binary=:all: --retries 1
      --target ${scratch} ${packages}
    RESULT_VARIABLE status ERROR_VARIABLE errors)
  if(status EQUAL 0)
    file(RENAME ${scratch} ${folder})
    return()
  endif()

  file(REMOVE_RECURSE ${scratch})
  set(${result} "" PARENT_SCOPE)
  # A strict build, such as CI's, must not pass with tests left out.
  set(severity WARNING)
  if(MILLPOND_WERROR)
    set(severity FATAL_ERROR)
  endif()
  message(${severity} "Could not fetch ${first}, which some tests need:\n${errors}")
endfunction()

# Defines millpond_rmm over an installed librmm package, which brings its own CCCL. The package's
# CMake files want a newer CMake.
function(millpond_import_rmm folder)
  if(TARGET millpond_rmm)
    return()
  endif()
  set(rmm ${folder}/librmm)
  set(logger ${folder}/rapids_logger)
  add_library(millpond_rmm INTERFACE IMPORTED GLOBAL)
  # Not as system folders, which nvcc searches after the toolkit's own CCCL. CCCL's headers declare
  # themselves system headers.
  target_compile_options(millpond_rmm INTERFACE -I${rmm}/include/rapids)
  target_include_directories(millpond_rmm INTERFACE ${rmm}/include ${logger}/include)
  target_link_libraries(millpond_rmm INTERFACE
    ${rmm}/lib64/librmm.so ${logger}/lib64/librapids_logger.so)
  # librmm.so can't find the logger by itself, so the program has to load it.
  target_link_options(millpond_rmm INTERFACE LINKER:--no-as-needed)
endfunction()
