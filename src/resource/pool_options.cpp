#include <algorithm>
#include <stdexcept>
#include <string>

#include <millpond/pool_options.hpp>
#include <millpond/size.hpp>

#include "driver/device.hpp"
#include "support/text.hpp"

namespace millpond {
namespace {

pool_backend parse_backend(std::string_view text) {
  for (const pool_backend each :
       {pool_backend::automatic, pool_backend::virtual_memory, pool_backend::chunks}) {
    if (lower_case(text) == to_string(each)) return each;
  }
  throw std::invalid_argument{in_quotes(text) + " is none of automatic, virtual_memory and chunks"};
}

// The device is asked only for a percentage, so that other text can be checked without one.
std::size_t parse_share(std::string_view text, device_id device) {
  return text.ends_with('%') ? parse_size(text, driver::total_bytes(device)) : parse_size(text);
}

void apply(pool_options& options, std::string_view setting, device_id device) {
  const std::size_t separator = std::min(setting.find_first_of(":="), setting.size());
  const std::string key = lower_case(trimmed(setting.substr(0, separator)));
  const std::string_view value = trimmed(setting.substr(std::min(separator + 1, setting.size())));
  try {
    if (key != "limit" && key != "headroom" && key != "backend") {
      throw std::invalid_argument{"it is none of limit, headroom and backend"};
    }
    if (value.empty()) throw std::invalid_argument{"it needs a value after a colon"};
    if (key == "backend") {
      options.backend = parse_backend(value);
    } else {
      (key == "limit" ? options.limit : options.headroom) = parse_share(value, device);
    }
  } catch (const std::invalid_argument& error) {
    throw std::invalid_argument{"the setting " + in_quotes(key) + ": " + error.what()};
  }
}

}  // namespace

const char* to_string(pool_backend backend) noexcept {
  if (backend == pool_backend::automatic) return "automatic";
  return backend == pool_backend::chunks ? "chunks" : "virtual_memory";
}

pool_options parse_pool_options(std::string_view text, device_id device) {
  pool_options options;
  while (!text.empty()) {
    const std::string_view setting = text.substr(0, text.find(','));
    text.remove_prefix(std::min(setting.size() + 1, text.size()));
    if (!trimmed(setting).empty()) apply(options, setting, device);
  }
  return options;
}

}  // namespace millpond
