#pragma once

#include <cstddef>
#include <cstdint>

namespace millpond::trace {

/// Of one row, which may hold a call stack in a further column.
inline constexpr std::size_t max_row_bytes = std::size_t{1} << 20;
/// The header must be among this many lines at the top.
inline constexpr std::uint64_t max_header_line = 100;
inline constexpr std::size_t max_streams = std::size_t{1} << 16;
/// 256 TiB has 15 digits, which is as many as a spreadsheet keeps.
inline constexpr std::uint64_t max_block_bytes = std::uint64_t{1} << 48;
inline constexpr std::uint64_t max_live_bytes = std::uint64_t{1} << 60;
inline constexpr std::size_t max_live_blocks = std::size_t{1} << 31;

}  // namespace millpond::trace
