#pragma once

#include <string>

namespace millpond::trace {

struct fuzz_outcome {
  bool accepted = false;
  /// Null, or the promise that was broken.
  const char* fault = nullptr;
};

/// Any bytes must give a playable script and a summary that agrees with it, or one clean refusal.
[[nodiscard]] fuzz_outcome check_any_bytes(const std::string& bytes);

}  // namespace millpond::trace
