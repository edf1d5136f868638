#include "trace/line_reader.hpp"

#include <algorithm>
#include <utility>

#include "trace/limits.hpp"
#include "trace/trace_error.hpp"

namespace millpond::trace {
namespace {

// Two `memchr`s beat a loop. The window keeps a file that has only one of the two ends linear.
std::size_t find_line_end(std::string_view text, std::size_t from) {
  constexpr std::size_t window_bytes = 256;
  for (; from < text.size(); from += window_bytes) {
    const std::string_view window = text.substr(from, window_bytes);
    const std::size_t feed = window.find('\n');
    const std::size_t end = std::min(feed, window.substr(0, feed).find('\r'));
    if (end != std::string_view::npos) return from + end;
  }
  return text.size();
}

}  // namespace

std::optional<std::string_view> line_reader::next() {
  if (std::exchange(after_carriage_return_, false)) {
    if (start_ == buffer_.size()) refill();
    if (start_ < buffer_.size() && buffer_[start_] == '\n') ++start_;
  }

  std::size_t length = 0;
  bool ended = false;
  do {
    const std::string_view rest = std::string_view{buffer_}.substr(start_);
    length = find_line_end(rest, length);
    ended = length != rest.size();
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
