#pragma once

#include <cstddef>

#include <c10/core/Device.h>

#include <millpond/any_resource.hpp>

namespace millpond::torch {

/// PyTorch's sizes are multiples of 512 bytes. One too large to round is too large to allocate.
constexpr std::size_t rounded(std::size_t bytes) noexcept {
  constexpr std::size_t mask = 511;
  return bytes + mask < bytes ? bytes : (bytes + mask) & ~mask;
}

/// A block, and the resource that it must go back to.
struct lease {
  void give_back(stream_ref stream) noexcept { source.deallocate(stream, pointer, bytes); }

  any_resource<> source;
  void* pointer = nullptr;
  std::size_t bytes = 0;
  c10::DeviceIndex device = 0;
};

}  // namespace millpond::torch
