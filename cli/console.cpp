#include "console.hpp"

#include <iomanip>
#include <iostream>

#include "trace/printable.hpp"

namespace millpond::cli {

void print_error(std::string_view message) {
  std::cerr << "millpond: error: " + trace::printable(message) + '\n';
}

void print_warning(std::string_view message) {
  std::cerr << "millpond: warning: " + trace::printable(message) + '\n';
}

void print_field(std::string_view name, std::string_view value) {
  constexpr int name_width = 17;
  std::cout << std::left << std::setw(name_width) << name << ' ' << std::right
            << trace::printable(value) << '\n';
}

}  // namespace millpond::cli
