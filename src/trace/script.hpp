#pragma once

#include <cstddef>
#include <cstdint>
#include <iosfwd>
#include <string>
#include <vector>

#include "trace/trace_error.hpp"

namespace millpond::trace {

enum class operation_kind : std::uint8_t { allocate, free };

/// One call on an allocator. A player keeps the block in `blocks[slot]` from allocate to free.
struct operation {
  /// As requested, never 0. A free repeats the bytes of its allocate.
  std::size_t bytes = 0;
  /// Below `script::slot_count`. Slots are reused, so that the player's table stays in cache.
  std::uint32_t slot = 0;
  /// An index into `script::streams`.
  std::uint16_t stream = 0;
  operation_kind kind = operation_kind::allocate;

  friend bool operator==(const operation&, const operation&) = default;
};
static_assert(sizeof(operation) == 16);

/// A trace with its addresses and streams resolved, so that playing it costs no look-up.
struct script {
  /// The trace's calls in order, then a free of each block that it left live, on the block's own
  /// stream. Nothing is live at the end, so a script can be played again and again.
  std::vector<operation> operations;
  /// The line of each operation. A free that the trace lacks has the line of its allocate.
  std::vector<std::uint64_t> lines;
  /// The recorded handles, in order of first use. They are names, not streams of this process.
  std::vector<std::uint64_t> streams;
  std::size_t slot_count = 0;
  /// Allocates, which is half of the operations.
  std::size_t pair_count = 0;
  /// The frees at the end of `operations` that the trace lacks.
  std::size_t leftover_count = 0;
  std::size_t peak_live_bytes = 0;
  /// Rows that gave no operation, apart from blank ones and those up to the header.
  std::uint64_t skipped_rows = 0;
  /// One sentence for each kind of row that was skipped or is in doubt, to be shown to the user.
  std::vector<std::string> warnings;
};

/// Reads RMM's CSV log. Throws `trace_error`.
[[nodiscard]] script read_script(std::istream& input);

/// The same from a file, or from standard input for "-".
[[nodiscard]] script load_script(const std::string& path);

}  // namespace millpond::trace
