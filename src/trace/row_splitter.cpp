#include "trace/row_splitter.hpp"

namespace millpond::trace {
namespace {

bool may_be_space(char c) { return c == ' ' || c == '\t' || static_cast<unsigned char>(c) >= 0x80; }

std::string_view trim(std::string_view text) {
  constexpr std::string_view no_break_space = "\xc2\xa0";
  const auto is_space = [](char c) { return c == ' ' || c == '\t'; };
  while (!text.empty()) {
    if (is_space(text.front())) {
      text.remove_prefix(1);
    } else if (is_space(text.back())) {
      text.remove_suffix(1);
    } else if (text.starts_with(no_break_space)) {
      text.remove_prefix(no_break_space.size());
    } else if (text.ends_with(no_break_space)) {
      text.remove_suffix(no_break_space.size());
    } else {
      break;
    }
  }
  return text;
}

}  // namespace

row_splitter::outcome row_splitter::split(std::string_view line) {
  cells_.clear();
  if (split_in_place(line)) return outcome::complete;
  cells_.clear();
  unquoted_.clear();
  ends_.clear();
  return unquote(line, false);
}

// False unless the quotes that matter are a cell's first and last character.
bool row_splitter::split_in_place(std::string_view line) {
  for (;;) {
    const bool is_quoted = line.starts_with('"');
    std::size_t end = is_quoted ? line.find('"', 1) : line.find(delimiter_);
    std::string_view cell = is_quoted ? line.substr(1, end - 1) : line.substr(0, end);
    if (is_quoted) {
      if (end == std::string_view::npos) return false;
      ++end;
      if (end != line.size() && line[end] != delimiter_) return false;
    }
    if (!cell.empty() && (may_be_space(cell.front()) || may_be_space(cell.back()))) {
      cell = trim(cell);
      if (!is_quoted && cell.starts_with('"')) return false;
    }
    cells_.push_back(cell);
    if (end >= line.size()) return true;
    line.remove_prefix(end + 1);
  }
}

row_splitter::outcome row_splitter::resume(std::string_view line) { return unquote(line, true); }

row_splitter::outcome row_splitter::unquote(std::string_view line, bool in_quotes) {
  const char* const storage = unquoted_.data();
  if (in_quotes) unquoted_ += '\n';
  outcome result = outcome::complete;
  for (bool closed = false;;) {
    if (in_quotes) {
      const std::size_t quote = line.find('"');
      unquoted_ += line.substr(0, quote);
      if (quote == std::string_view::npos) {
        result = outcome::open_quote;
        break;
      }
      line.remove_prefix(quote + 1);
      if (line.starts_with('"')) {
        unquoted_ += '"';
        line.remove_prefix(1);
      } else {
        in_quotes = false;
        closed = true;
      }
      continue;
    }
    const std::size_t end = line.find(delimiter_);
    const std::string_view bare = trim(line.substr(0, end));
    if (closed && !bare.empty()) {
      result = outcome::text_after_quote;
      break;
    }
    if (bare.starts_with('"')) {
      line.remove_prefix(line.find('"') + 1);
      in_quotes = true;
      continue;
    }
    unquoted_ += bare;
    ends_.push_back(unquoted_.size());
    if (end == std::string_view::npos) break;
    line.remove_prefix(end + 1);
    closed = false;
  }

  // Keeping the cells of earlier lines makes a row of many lines cost linear time.
  if (unquoted_.data() != storage) cells_.clear();
  for (std::size_t cell = cells_.size(); cell < ends_.size(); ++cell) {
    const std::size_t start = cell == 0 ? 0 : ends_[cell - 1];
    cells_.push_back(trim(std::string_view{unquoted_}.substr(start, ends_[cell] - start)));
  }
  return result;
}

}  // namespace millpond::trace
