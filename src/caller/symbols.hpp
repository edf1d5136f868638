#pragma once

#include <cstdint>
#include <string>

namespace millpond {

struct code_place {
  /// Without its result, parameters and template arguments. Empty where the file is stripped.
  std::string function;
  /// Without its folder.
  std::string file;
  /// What `addr2line -e file` takes.
  std::uintptr_t offset = 0;
};

/// Slow: it may read the file's symbol table, which also names what isn't exported.
[[nodiscard]] code_place place_of_call(std::uintptr_t return_address);

/// "function (file+0xoffset)", or as much of it as is known.
[[nodiscard]] std::string to_string(const code_place& place);

}  // namespace millpond
