#include "flags.hpp"

#include <charconv>
#include <stdexcept>
#include <system_error>

#include <millpond/size.hpp>

#include "support/printable.hpp"
#include "trace/devices.hpp"
#include "trace/limits.hpp"

namespace millpond::cli {

std::uint64_t read_count(const std::string& flag, const std::string& text, std::uint64_t least,
                         std::uint64_t most) {
  std::uint64_t count = 0;
  const char* const last = text.data() + text.size();
  const auto [end, error] = std::from_chars(text.data(), last, count);
  if (error != std::errc{} || end != last || count < least || count > most) {
    throw std::invalid_argument{flag + ": " + excerpt(text) + " is not a whole number from " +
                                std::to_string(least) + " to " + std::to_string(most)};
  }
  return count;
}

std::size_t read_size(const std::string& flag, const std::string& text,
                      std::optional<std::size_t> whole) {
  try {
    return whole ? parse_size(text, *whole) : parse_size(text);
  } catch (const std::invalid_argument& error) {
    throw std::invalid_argument{flag + ": " + error.what()};
  }
}

std::optional<int> read_device(const std::optional<std::string>& text) {
  if (!text) return std::nullopt;
  if (*text == "host") return trace::host_device;
  try {
    return static_cast<int>(read_count("--device", *text, 0, trace::max_devices - 1));
  } catch (const std::invalid_argument& error) {
    throw std::invalid_argument{std::string{error.what()} + ", or host"};
  }
}

}  // namespace millpond::cli
