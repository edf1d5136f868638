include("${CMAKE_CURRENT_LIST_DIR}/millpond-targets.cmake")
