if(NOT MILLPOND_SANITIZE MATCHES "^(|thread|address)$")
  message(FATAL_ERROR "MILLPOND_SANITIZE is '${MILLPOND_SANITIZE}'; it takes thread or address.")
endif()

# The language level, warnings and sanitizers of the project's own targets. None reaches a consumer.
function(millpond_target_defaults target)
  target_compile_features(${target} PRIVATE cxx_std_20)

  set(cxx_flags -Wall -Wextra -Wpedantic -Wshadow -Wconversion)
  # In a unity build, GCC takes each source file for a header.
  set(is_unity $<BOOL:$<TARGET_PROPERTY:UNITY_BUILD>>)
  list(APPEND cxx_flags $<$<AND:$<CXX_COMPILER_ID:GNU>,${is_unity}>:-Wno-subobject-linkage>)
  # The host code that nvcc generates is not pedantic.
  set(cuda_flags -Xcompiler=-Wall,-Wextra,-Wshadow)
  if(MILLPOND_WERROR)
    list(APPEND cxx_flags -Werror)
    list(APPEND cuda_flags -Werror=all-warnings -Xcompiler=-Werror)
  endif()

  if(MILLPOND_SANITIZE STREQUAL "thread")
    set(sanitizer_flags -fsanitize=thread)
  elseif(MILLPOND_SANITIZE STREQUAL "address")
    set(sanitizer_flags -fsanitize=address,undefined -fno-sanitize-recover=all)
  else()
    set(sanitizer_flags "")
  endif()
  if(sanitizer_flags)
    list(APPEND cxx_flags ${sanitizer_flags} -fno-omit-frame-pointer)
    target_link_options(${target} PRIVATE ${sanitizer_flags})
  endif()

  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANGUAGE:CXX>:${cxx_flags}>" "$<$<COMPILE_LANGUAGE:CUDA>:${cuda_flags}>")
endfunction()
