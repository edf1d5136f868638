#pragma once

#include <cstddef>
#include <optional>

#include "heap/block_table.hpp"
#include "support/bytes.hpp"

namespace millpond {

/// Blocks from this size on belong to the large zone.
inline constexpr std::size_t large_bytes = mib;

/// A request's size and alignment. Neither exceeds `block::max_bytes`, so no sum here wraps.
struct need {
  need(std::size_t requested_bytes, std::size_t asked_alignment) noexcept
      : requested{requested_bytes},
        bytes{round_up(requested_bytes, unit_bytes)},
        alignment{asked_alignment < unit_bytes ? unit_bytes : asked_alignment} {}

  [[nodiscard]] zone where() const noexcept {
    return bytes < large_bytes ? zone::small : zone::large;
  }

  /// Any range of this size holds the block.
  [[nodiscard]] std::size_t padded_bytes() const noexcept { return bytes + alignment - unit_bytes; }

  /// The first place in `room` for the block.
  [[nodiscard]] std::optional<extent> place_in(extent room) const noexcept {
    const extent place{room.first, round_up(room.address, alignment), bytes};
    return place.end() <= room.end() ? std::optional{place} : std::nullopt;
  }

  std::size_t requested;
  std::size_t bytes;
  std::size_t alignment;
};

}  // namespace millpond
