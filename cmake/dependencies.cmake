# The libraries of the command, the tests and the benchmark. The library itself needs none.

# Sets `result` to the unpacked top folder of the archive, or to "" if it can't be had.
function(millpond_fetch_archive result name url sha256)
  string(SUBSTRING ${sha256} 0 12 pin)
  set(folder ${MILLPOND_DEPS_DIR}/${name}-${pin})
  set(${result} ${folder} PARENT_SCOPE)

  file(LOCK ${MILLPOND_DEPS_DIR} DIRECTORY GUARD FUNCTION)
  if(EXISTS ${folder})
    return()
  endif()

  message(STATUS "Fetching ${url}")
  set(scratch ${folder}.partial)
  file(REMOVE_RECURSE ${scratch})
  # EXPECTED_HASH would make a failed download fatal.
  file(DOWNLOAD ${url} ${scratch}/archive STATUS status INACTIVITY_TIMEOUT 20 TIMEOUT 120
    TLS_VERIFY ON)
  list(POP_FRONT status code)
  if(code EQUAL 0)
    file(SHA256 ${scratch}/archive actual)
    if(NOT actual STREQUAL sha256)
      set(code 1)
      set(status "its SHA-256 is ${actual}, not ${sha256}")
    endif()
  endif()
  if(code EQUAL 0)
    file(ARCHIVE_EXTRACT INPUT ${scratch}/archive DESTINATION ${scratch}/unpacked)
    file(GLOB top ${scratch}/unpacked/*)
    file(RENAME ${top} ${folder})
  else()
    message(STATUS "Could not fetch ${name}: ${status}")
    set(${result} "" PARENT_SCOPE)
  endif()
  file(REMOVE_RECURSE ${scratch})
endfunction()

# millpond_require(PACKAGE VERSION oldest URL archive SHA256 hash DEBIAN package...)
#
# Gives the targets of a CMake package. It takes the first that works of: an installed copy, the
# makers' archive, and the distribution's packages unpacked beside the other downloads.
function(millpond_require package)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "VERSION;URL;SHA256" "DEBIAN")
  set(debian_root ${MILLPOND_DEPS_DIR}/debian)
  find_package(${package} ${arg_VERSION} CONFIG QUIET PATHS ${debian_root}/usr)
  if(${package}_FOUND)
    return()
  endif()

  millpond_fetch_archive(source ${package} ${arg_URL} ${arg_SHA256})
  if(source)
    set(folder ${PROJECT_BINARY_DIR}/dependencies/${package})
    if(CMAKE_VERSION VERSION_GREATER_EQUAL 3.25)
      add_subdirectory(${source} ${folder} EXCLUDE_FROM_ALL SYSTEM)
    else()
      add_subdirectory(${source} ${folder} EXCLUDE_FROM_ALL)
    endif()
    return()
  endif()

  find_program(MILLPOND_APT_GET apt-get)
  if(MILLPOND_APT_GET)
    message(STATUS "Fetching the distribution's ${package}")
    execute_process(COMMAND ${PROJECT_SOURCE_DIR}/scripts/unpack-debs ${debian_root} ${arg_DEBIAN})
    find_package(${package} ${arg_VERSION} CONFIG QUIET PATHS ${debian_root}/usr)
  endif()
  if(NOT ${package}_FOUND)
    message(FATAL_ERROR
      "${package} ${arg_VERSION} or later is not installed and could not be fetched. Run one of\n"
      "  sudo apt-get install libcli11-dev nlohmann-json3-dev libgtest-dev libgmock-dev\n"
      "  sudo dnf install cli11-devel json-devel gtest-devel gmock-devel")
  endif()
endfunction()

function(millpond_require_cli11)
  millpond_require(CLI11 VERSION 2.1 DEBIAN libcli11-dev
    URL https://github.com/CLIUtils/CLI11/archive/refs/tags/v2.4.2.tar.gz
    SHA256 f2d893a65c3b1324c50d4e682c0cdc021dd0477ae2c048544f39eed6654b699a)
endfunction()

function(millpond_require_json)
  millpond_require(nlohmann_json VERSION 3.10 DEBIAN nlohmann-json3-dev
    URL https://github.com/nlohmann/json/releases/download/v3.11.3/json.tar.xz
    SHA256 d6c65aca6b1ed68e7a182f4757257b107ae403032760ed6ef121c9d55e81757d)
endfunction()

function(millpond_require_googletest)
  millpond_require(GTest VERSION 1.11 DEBIAN libgtest-dev libgmock-dev
    URL https://github.com/google/googletest/archive/refs/tags/v1.14.0.tar.gz
    SHA256 8ad598c73ad796e0d8280b082cebd82a630d73e73cd3c70057938a6501bba5d7)
endfunction()

# Gives ZLIB::ZLIB from the same three sources. zlib installs no CMake package, and its own build
# writes into its source folder, so the archive's decompressor is compiled here.
macro(millpond_require_zlib)
  find_package(ZLIB QUIET)
  if(NOT ZLIB_FOUND)
    millpond_fetch_archive(zlib_source zlib
      https://github.com/madler/zlib/releases/download/v1.3.1/zlib-1.3.1.tar.gz
      9a93b2b7dfdac77ceba5a558a580e74667dd6fede4585b91eefb60f03b72df23)
    if(zlib_source)
      enable_language(C)
      set(zlib_files adler32.c crc32.c inffast.c inflate.c inftrees.c zutil.c)
      list(TRANSFORM zlib_files PREPEND ${zlib_source}/)
      add_library(millpond_zlib STATIC EXCLUDE_FROM_ALL ${zlib_files})
      target_include_directories(millpond_zlib SYSTEM PUBLIC ${zlib_source})
      set_target_properties(millpond_zlib PROPERTIES POSITION_INDEPENDENT_CODE ON)
      add_library(ZLIB::ZLIB ALIAS millpond_zlib)
    else()
      set(ZLIB_ROOT ${MILLPOND_DEPS_DIR}/debian/usr)
      if(NOT EXISTS ${ZLIB_ROOT}/include/zlib.h)
        execute_process(COMMAND
          ${PROJECT_SOURCE_DIR}/scripts/unpack-debs ${MILLPOND_DEPS_DIR}/debian zlib1g-dev)
      endif()
      find_library(ZLIB_LIBRARY libz.a HINTS ${ZLIB_ROOT}/lib/${CMAKE_LIBRARY_ARCHITECTURE})
      find_package(ZLIB QUIET)
    endif()
  endif()
  if(NOT TARGET ZLIB::ZLIB)
    message(FATAL_ERROR "zlib is not installed and could not be fetched. Run one of\n"
      "  sudo apt-get install zlib1g-dev\n  sudo dnf install zlib-devel")
  endif()
endmacro()
