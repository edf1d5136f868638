#pragma once

#include <fstream>
#include <iosfwd>
#include <string>

namespace millpond::trace {

/// Opens `path` in `file` and returns it; "-" gives standard input. Throws `trace_error`.
[[nodiscard]] std::istream& open_input(const std::string& path, std::ifstream& file);

/// Gives a stream's text piece by piece, without its byte-order mark and with UTF-16 as UTF-8.
class text_input {
 public:
  explicit text_input(std::istream& input) : input_{input} {}

  /// Appends the next piece, or returns false at the end. Throws `trace_error` for a failed read
  /// and for a compressed file or a workbook.
  bool append_to(std::string& text);

 private:
  enum class encoding { unknown, bytes, utf16_little, utf16_big };

  void detect_encoding();
  void append_utf16(std::string& text);

  std::istream& input_;
  std::string piece_;
  encoding encoding_ = encoding::unknown;
  char32_t high_surrogate_ = 0;
};

}  // namespace millpond::trace
