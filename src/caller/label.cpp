#include "caller/label.hpp"

#include "support/printable.hpp"

namespace millpond {
namespace {

std::string cell_of(std::string_view text) {
  // A spreadsheet would take it for a formula. The reader takes the mark off.
  std::string cell = std::string_view{"=+-@'"}.find(text.front()) != text.npos ? "'" : "";
  for (const char letter : text) cell.append(letter == '"' ? 2 : 1, letter);
  const bool plain =
      text.find_first_of("\",;") == text.npos && !text.starts_with(' ') && !text.ends_with(' ');
  return plain ? cell : '"' + cell + '"';
}

// Cuts between two characters.
std::string_view start_of(std::string_view text) noexcept {
  if (text.size() <= max_label_bytes) return text;
  std::size_t length = max_label_bytes;
  while (length > max_label_bytes - 3 && (text[length] & 0xc0) == 0x80) --length;
  return text.substr(0, length);
}

}  // namespace

const label* label_of(std::string_view text) {
  static constinit interned<std::string, label, std::hash<std::string_view>> labels;
  if (text.empty()) return nullptr;
  text = start_of(text);
  const label* const found = labels.find(text, [&] {
    const std::string shown = printable(text);
    return label{shown, cell_of(shown)};
  });
  if (found != nullptr) return found;
  static const auto* const rest = new label{"(too many names)", "(too many names)"};
  return rest;
}

}  // namespace millpond
