#pragma once

#include <cstddef>
#include <string>

// Stands in for compute-sanitizer: NVTX loads it, and it keeps the heaps and regions.
namespace millpond::test::nvtx {

/// Whether one region holds all the bytes.
bool allows(const void* pointer, std::size_t bytes);

std::size_t heaps();
std::size_t regions();

/// One line for each call that broke the API's rules.
std::string misuse();

}  // namespace millpond::test::nvtx
