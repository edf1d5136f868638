#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace millpond::cli {

/// A file that appears whole or not at all: it is written under another name and then renamed.
/// A pipe or a device, such as /dev/stdout, is written directly.
class output_file {
 public:
  /// Writes nothing yet. Throws `std::invalid_argument` where it is plain that writing would fail.
  output_file(const std::string& flag, std::string path);
  output_file(const output_file&) = delete;
  output_file& operator=(const output_file&) = delete;
  /// Removes what was written and not committed.
  ~output_file();

  /// The path with its links resolved.
  [[nodiscard]] const std::filesystem::path& target() const noexcept { return target_; }

  /// Both throw `std::system_error`.
  void write(std::string_view text);
  void commit();

 private:
  [[noreturn]] void fail(int error) const;

  std::string path_;
  std::filesystem::path target_;
  bool direct_ = false;
  std::string draft_;
};

/// Returns 0, or the `errno` of a write that failed.
[[nodiscard]] int write_all(int descriptor, std::string_view bytes);

}  // namespace millpond::cli
