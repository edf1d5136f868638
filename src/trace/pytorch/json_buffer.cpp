#include "trace/pytorch/json_buffer.hpp"

#include <utility>

#include "trace/limits.hpp"
#include "trace/trace_error.hpp"

namespace millpond::trace {

std::uint64_t json_buffer::place() const noexcept {
  const char* const next = interrupted_ != nullptr ? interrupted_ : gptr();
  return before_piece_ + (piece_.empty() ? 0 : static_cast<std::uint64_t>(next - piece_.data()));
}

void json_buffer::restart_with(std::string text) {
  restart_place_ = place();
  first_ = std::move(text);
  interrupted_ = gptr();
  setg(first_.data(), first_.data(), first_.data() + first_.size());
}

json_buffer::int_type json_buffer::underflow() {
  if (interrupted_ != nullptr) {
    setg(piece_.data(), std::exchange(interrupted_, nullptr), piece_.data() + piece_.size());
    if (gptr() != egptr()) return traits_type::to_int_type(*gptr());
  }
  since_token_ += piece_.size();
  if (since_token_ > max_text_bytes + piece_.size()) {
    throw trace_error{"a string or a gap in its JSON is longer than the limit of " +
                      std::to_string(max_text_bytes) + " bytes"};
  }
  before_piece_ += piece_.size();
  piece_.clear();
  while (piece_.empty()) {
    if (!input_.append_to(piece_)) return traits_type::eof();
  }
  if (progress_) progress_(0, input_.bytes().count());
  setg(piece_.data(), piece_.data(), piece_.data() + piece_.size());
  return traits_type::to_int_type(piece_.front());
}

}  // namespace millpond::trace
