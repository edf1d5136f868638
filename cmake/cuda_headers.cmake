# Defines millpond_cuda_headers, which gives cuda.h and cudaTypedefs.h: all that the library needs
# of CUDA at build time, beside NVTX's. They come from a toolkit, or else from NVIDIA's packages.

function(millpond_fetch_cuda_headers result name)
  set(requirements ${PROJECT_SOURCE_DIR}/requirements/${name}-headers.txt)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${requirements})
  file(STRINGS ${requirements} pin REGEX "==")
  string(REGEX MATCH "[0-9]+[0-9.]+" version "${pin}")
  set(folder ${MILLPOND_DEPS_DIR}/${name}-headers-${version})
  set(${result} ${folder} PARENT_SCOPE)

  file(LOCK ${MILLPOND_DEPS_DIR} DIRECTORY GUARD FUNCTION)
  if(EXISTS ${folder})
    return()
  endif()

  message(STATUS "No CUDA toolkit has them: fetching the ${name} headers ${version}")
  set(scratch ${folder}.partial)
  file(REMOVE_RECURSE ${scratch})
  execute_process(
    COMMAND python3 -m pip download --quiet --no-deps --only-binary=:all: --require-hashes
      --requirement ${requirements} --dest ${scratch}
    RESULT_VARIABLE status ERROR_VARIABLE errors)
  if(NOT status EQUAL 0)
    message(FATAL_ERROR
      "Could not fetch CUDA's headers with pip (${status}):\n${errors}\n"
      "If pip is missing, run one of\n"
      "  sudo apt-get install python3-pip\n"
      "  sudo dnf install python3-pip\n"
      "With no network, name a toolkit: -DCUDAToolkit_ROOT=DIR")
  endif()
  file(GLOB wheel ${scratch}/*.whl)
  file(ARCHIVE_EXTRACT INPUT ${wheel} DESTINATION ${scratch})
  file(GLOB headers ${scratch}/nvidia/*/include)
  file(RENAME ${headers} ${folder})
  file(REMOVE_RECURSE ${scratch})
endfunction()

# pip hides itself from a wheel's build, so pyproject.toml has it install the package beforehand.
function(millpond_installed_cuda_headers result package header)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "from importlib.metadata import files; print(next(\
file.locate().parent for file in files('${package}') if file.name == '${header}'))"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  set(${result} "${folder}" PARENT_SCOPE)
endfunction()

set(millpond_cuda_include_dirs "")
find_package(CUDAToolkit 12.0 QUIET)
if(CUDAToolkit_FOUND)
  set(millpond_cuda_include_dirs ${CUDAToolkit_INCLUDE_DIRS})
elseif(SKBUILD)
  millpond_installed_cuda_headers(millpond_cuda_include_dirs nvidia-cuda-runtime cuda.h)
endif()
if(NOT millpond_cuda_include_dirs)
  millpond_fetch_cuda_headers(millpond_cuda_include_dirs cuda)
endif()
message(STATUS "CUDA's headers: ${millpond_cuda_include_dirs}")

add_library(millpond_cuda_headers INTERFACE)
target_include_directories(millpond_cuda_headers SYSTEM INTERFACE ${millpond_cuda_include_dirs})

# The folder of nvToolsExtMem.h, which older toolkits lack.
find_path(millpond_nvtx_dir nvToolsExtMem.h PATHS ${millpond_cuda_include_dirs} PATH_SUFFIXES nvtx3
  NO_DEFAULT_PATH NO_CACHE)
if(NOT millpond_nvtx_dir AND SKBUILD)
  millpond_installed_cuda_headers(millpond_nvtx_dir nvidia-nvtx nvToolsExtMem.h)
endif()
if(NOT millpond_nvtx_dir)
  millpond_fetch_cuda_headers(millpond_nvtx_dir nvtx)
  string(APPEND millpond_nvtx_dir /nvtx3)
endif()
