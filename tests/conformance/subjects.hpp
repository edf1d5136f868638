#pragma once

#include <atomic>
#include <cstddef>
#include <ostream>
#include <vector>

#include <millpond/any_resource.hpp>

namespace millpond::test {

/// What a subject with a limit may hold.
inline constexpr std::size_t subject_limit = std::size_t{64} << 20;

/// A resource, or a stack of them, on device 0.
struct subject {
  const char* name = nullptr;
  any_resource<> (*make)() = nullptr;
  bool host_accessible = false;
  bool limited = false;
  /// False where a free on a stream must wait for it.
  bool frees_in_capture = true;
};

void PrintTo(const subject& value, std::ostream* out);

/// To put a new resource under the suite, add it here.
std::vector<subject> subjects();

/// How often an `out_of_memory_adaptor` of a subject has called its callback.
extern std::atomic<int> spill_count;

}  // namespace millpond::test
