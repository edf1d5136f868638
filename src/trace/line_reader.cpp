#include "trace/line_reader.hpp"

#include <algorithm>
#include <utility>

#include "trace/limits.hpp"
#include "trace/trace_error.hpp"

namespace millpond::trace {

std::optional<std::string_view> line_reader::next() {
  if (std::exchange(after_carriage_return_, false)) {
    if (start_ == buffer_.size()) refill();
    if (start_ < buffer_.size() && buffer_[start_] == '\n') ++start_;
  }

  std::size_t length = 0;
  bool ended = false;
  do {
    const std::string_view rest = std::string_view{buffer_}.substr(start_);
    const auto end = std::find_if(rest.begin() + length, rest.end(),
                                  [](char c) { return c == '\n' || c == '\r'; });
    length = static_cast<std::size_t>(end - rest.begin());
    ended = end != rest.end();
    if (length > max_row_bytes) {
      throw trace_error{number_ + 1, "it is longer than the limit of " +
                                         std::to_string(max_row_bytes) + " bytes"};
    }
  } while (!ended && refill());
  if (!ended && length == 0) return std::nullopt;

  const std::string_view line{buffer_.data() + start_, length};
  start_ += length;
  if (ended) after_carriage_return_ = buffer_[start_++] == '\r';
  unterminated_ = !ended;
  ++number_;
  return line;
}

bool line_reader::refill() {
  buffer_.erase(0, std::exchange(start_, 0));
  return input_.append_to(buffer_);
}

}  // namespace millpond::trace
