#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace millpond::trace {

/// A trace can't be read. `what()` is "line 12: cause" and is safe to print on a terminal.
class trace_error : public std::runtime_error {
 public:
  /// For a fault of the whole file.
  explicit trace_error(const std::string& cause) : std::runtime_error{cause} {}
  trace_error(std::uint64_t line, const std::string& cause)
      : std::runtime_error{"line " + std::to_string(line) + ": " + cause}, line_{line} {}

  /// Counted from 1; 0 for a fault of the whole file.
  [[nodiscard]] std::uint64_t line() const noexcept { return line_; }

 private:
  std::uint64_t line_ = 0;
};

}  // namespace millpond::trace
