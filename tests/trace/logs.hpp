#pragma once

#include <sstream>
#include <string>
#include <string_view>

#include "trace/script.hpp"

namespace millpond::trace {

inline const std::string header = "Thread,Time,Action,Pointer,Size,Stream\n";

/// Two streams, a reused address, a free on another stream, and two blocks left live.
inline const std::string clean_log = header +
                                     "47,13:05:09.000001,allocate,0x7f0a00000000,1465672,0\n"
                                     "47,13:05:09.000002,allocate,0x7f0a00200000,1024,0x3ad19d80\n"
                                     "48,13:05:09.000003,free,0x7f0a00000000,1465672,0x3ad19d80\n"
                                     "47,13:05:09.000004,allocate,0x7f0a00000000,512,0\n"
                                     "48,13:05:09.000005,allocate,0x7f0a00400000,77,0x3ad19d80\n"
                                     "48,13:05:09.000006,free,0x7f0a00200000,1024,0x3ad19d80\n";

inline script parse(const std::string& text) {
  std::istringstream input{text};
  return read_script(input);
}

/// The message that the text is refused with.
inline std::string refusal(const std::string& text) {
  try {
    parse(text);
  } catch (const trace_error& error) {
    return error.what();
  }
  return "accepted";
}

inline std::string replaced(std::string text, std::string_view from, std::string_view to) {
  for (auto at = text.find(from); at != std::string::npos; at = text.find(from, at + to.size())) {
    text.replace(at, from.size(), to);
  }
  return text;
}

}  // namespace millpond::trace
