#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "trace/script.hpp"

namespace millpond::cli {

/// Keeps a script's operations in a file with no name in the folder for temporary files, since a
/// trace can be read only once and may be too long for memory. Throws `std::system_error`.
class spool {
 public:
  spool();
  spool(const spool&) = delete;
  spool& operator=(const spool&) = delete;
  ~spool();

  void append(std::span<const trace::operation> operations);
  [[nodiscard]] std::uint64_t size() const noexcept { return size_; }
  /// Some operations from the one at `first` on, valid until the next call.
  [[nodiscard]] std::span<const trace::operation> read(std::uint64_t first);

 private:
  int descriptor_ = -1;
  std::uint64_t size_ = 0;
  std::vector<trace::operation> batch_;
};

}  // namespace millpond::cli
