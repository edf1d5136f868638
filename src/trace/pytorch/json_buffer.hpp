#pragma once

#include <cstddef>
#include <cstdint>
#include <streambuf>
#include <string>

#include "trace/pytorch/history.hpp"
#include "trace/text_input.hpp"

namespace millpond::trace {

/// Gives a profile's text to the JSON library. That keeps a whole token, so the text between two of
/// them is limited here.
class json_buffer : public std::streambuf {
 public:
  json_buffer(text_input& input, const progress_callback& progress)
      : input_{input}, progress_{progress} {}

  void note_token() noexcept { since_token_ = 0; }
  /// How many bytes of the file's text have been taken.
  [[nodiscard]] std::uint64_t place() const noexcept;

  /// Makes `text` come before what is left. The last such text must have been taken.
  void restart_with(std::string text);
  /// How many bytes have been taken since then, with that text.
  [[nodiscard]] std::uint64_t since_restart() const noexcept {
    return first_.size() + place() - restart_place_;
  }

 protected:
  int_type underflow() override;

 private:
  text_input& input_;
  const progress_callback& progress_;
  std::string piece_;
  std::uint64_t before_piece_ = 0;
  std::size_t since_token_ = 0;
  std::string first_;
  std::uint64_t restart_place_ = 0;
  /// Where the piece goes on, while `first_` is being taken.
  char* interrupted_ = nullptr;
};

}  // namespace millpond::trace
