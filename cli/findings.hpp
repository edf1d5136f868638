#pragma once

#include <string>
#include <vector>

#include "trace/summary.hpp"

namespace millpond::cli {

/// An answer in a few sentences. The text, the JSON and the page all open with the same ones.
struct finding {
  std::string topic;
  std::string text;
};

/// What happened, what held the memory, whether a bigger card would have helped, and what grows.
[[nodiscard]] std::vector<finding> find_answers(const trace::summary& summary);

}  // namespace millpond::cli
