# Installs the build in BUILD, then moves the tree to PREFIX, where it must still work.

file(REMOVE_RECURSE ${PREFIX} ${PREFIX}.before_move)
unset(ENV{DESTDIR})
execute_process(COMMAND ${CMAKE_COMMAND} --install ${BUILD} --prefix ${PREFIX}.before_move
  COMMAND_ERROR_IS_FATAL ANY)
file(RENAME ${PREFIX}.before_move ${PREFIX})

if(NOT EXISTS ${PREFIX}/share/doc/millpond/LICENSE)
  message(FATAL_ERROR "The licence was not installed")
endif()
file(GLOB_RECURSE versioned ${PREFIX}/*/libmillpond.so.*)
if(NOT versioned)
  message(FATAL_ERROR "The library has no version in its name")
endif()
file(GLOB_RECURSE package_files ${PREFIX}/*.cmake)
foreach(package_file IN LISTS package_files)
  file(STRINGS ${package_file} absolute REGEX "[\":; ]/[A-Za-z]")
  list(FILTER absolute EXCLUDE REGEX "^ *#")
  if(absolute)
    message(FATAL_ERROR "${package_file} has an absolute path: ${absolute}")
  endif()
endforeach()
