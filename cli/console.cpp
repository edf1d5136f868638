#include "console.hpp"

#include <unistd.h>

#include <iomanip>
#include <iostream>

#include "support/printable.hpp"

namespace millpond::cli {
namespace {

constexpr std::chrono::milliseconds progress_interval{200};
constexpr std::string_view erase_line = "\r\x1b[K";

}  // namespace

void print_error(std::string_view message) {
  std::cerr << "millpond: error: " + printable(message) + '\n';
}

void print_warning(std::string_view message) {
  std::cerr << "millpond: warning: " + printable(message) + '\n';
}

void print_field(std::string_view name, std::string_view value) {
  constexpr int name_width = 17;
  std::cout << std::left << std::setw(name_width) << name << ' ' << std::right << printable(value)
            << '\n';
}

void print_paragraph(std::string_view name, std::string_view text) {
  constexpr std::size_t text_width = 80;
  while (text.size() > text_width) {
    std::size_t space = text.rfind(' ', text_width);
    if (space == std::string_view::npos) space = text.find(' ');
    if (space == std::string_view::npos) break;
    print_field(name, text.substr(0, space));
    text.remove_prefix(space + 1);
    name = "";
  }
  print_field(name, text);
}

progress_line::progress_line()
    : due_{std::chrono::steady_clock::now() + progress_interval},
      on_terminal_{isatty(STDERR_FILENO) == 1} {}

progress_line::~progress_line() {
  if (shown_) std::cerr << erase_line;
}

void progress_line::show(std::string_view text) {
  const auto now = std::chrono::steady_clock::now();
  if (!on_terminal_ || now < due_) return;
  due_ = now + progress_interval;
  shown_ = true;
  std::cerr << std::string{erase_line} + "millpond: " + printable(text);
}

}  // namespace millpond::cli
