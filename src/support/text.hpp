#pragma once

#include <algorithm>
#include <string>
#include <string_view>

namespace millpond {

inline std::string_view trimmed(std::string_view text) noexcept {
  constexpr std::string_view blanks = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(blanks), text.size()));
  return text.substr(0, text.find_last_not_of(blanks) + 1);
}

inline std::string lower_case(std::string_view text) {
  std::string result{text};
  for (char& letter : result) {
    if (letter >= 'A' && letter <= 'Z') letter = static_cast<char>(letter - 'A' + 'a');
  }
  return result;
}

/// A user's text for a message: short, and with nothing that a terminal would act on.
inline std::string in_quotes(std::string_view text) {
  constexpr std::size_t longest = 64;
  std::string result{"\""};
  for (const char letter : text.substr(0, longest)) {
    result += letter >= ' ' && letter <= '~' ? letter : '?';
  }
  return result + (text.size() > longest ? "...\"" : "\"");
}

}  // namespace millpond
