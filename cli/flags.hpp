#pragma once

// The values of flags that several subcommands have. Each function throws `std::invalid_argument`,
// naming the flag.

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

namespace millpond::cli {

inline constexpr std::size_t max_simulated_bytes = std::size_t{16} << 40;

std::uint64_t read_count(const std::string& flag, const std::string& text, std::uint64_t least,
                         std::uint64_t most);

/// A percentage is of `whole`, and is refused without it.
std::size_t read_size(const std::string& flag, const std::string& text,
                      std::optional<std::size_t> whole = std::nullopt);

/// `--device`: an ordinal or "host".
std::optional<int> read_device(const std::optional<std::string>& text);

}  // namespace millpond::cli
