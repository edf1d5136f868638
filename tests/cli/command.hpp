#pragma once

#include <string>
#include <vector>

namespace millpond::cli {

/// A new folder that is removed with this object.
class scratch_folder {
 public:
  scratch_folder();
  scratch_folder(const scratch_folder&) = delete;
  scratch_folder& operator=(const scratch_folder&) = delete;
  ~scratch_folder();

  /// Returns the file's path.
  [[nodiscard]] std::string write(const std::string& name, const std::string& text) const;

 private:
  std::string path_;
};

struct command_result {
  /// The exit code, or 128 plus the signal.
  int code = 0;
  std::string out;
  std::string err;
};

/// Runs the built `millpond` with `input` as its standard input. It sees no GPU, and none of the
/// caller's `MILLPOND_` variables but the "NAME=value" of `variables`.
command_result run_command(std::vector<std::string> arguments, const std::string& input = "",
                           std::vector<std::string> variables = {});

[[nodiscard]] std::string demo_trace();

}  // namespace millpond::cli
