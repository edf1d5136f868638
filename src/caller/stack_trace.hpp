#pragma once

#include <string>
#include <vector>

namespace millpond {

/// The return addresses of the innermost calls that led here, the caller's first.
[[nodiscard]] std::vector<const void*> capture_stack();

/// "function (file+0xoffset)", or as much of it as is known. It is printable.
[[nodiscard]] std::string describe_frame(const void* return_address);

/// A C++ symbol as its source spells it; any other as it is.
[[nodiscard]] std::string demangled(const char* symbol);

/// "0x7f00".
[[nodiscard]] std::string address_text(const void* address);

}  // namespace millpond
