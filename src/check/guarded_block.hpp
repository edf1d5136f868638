#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "caller/call_site.hpp"
#include "check/fence_queues.hpp"
#include "support/bytes.hpp"

namespace millpond::checking {

/// The least that is guarded on each side.
inline constexpr std::size_t guard_bytes = 256;

/// A user's block, inside a larger one of the core:
///
///     base     front()     address     end()     back()
///     | padding | guard     | bytes     | guard   |
struct guarded_block {
  [[nodiscard]] std::uintptr_t front() const noexcept { return address - guard_bytes; }
  [[nodiscard]] std::uintptr_t end() const noexcept { return address + bytes; }
  [[nodiscard]] std::uintptr_t back() const noexcept {
    return round_up(end(), guard_bytes) + guard_bytes;
  }
  [[nodiscard]] std::size_t outer_bytes() const noexcept { return back() - base; }
  [[nodiscard]] void* pointer() const noexcept { return reinterpret_cast<void*>(address); }
  [[nodiscard]] void* outer_pointer() const noexcept { return reinterpret_cast<void*>(base); }

  /// "the block of 100 bytes at 0x100, allocated at ...", and where it was freed.
  [[nodiscard]] std::string description() const;

  std::uintptr_t base = 0;
  std::uintptr_t address = 0;
  std::size_t bytes = 0;
  const call_site* allocated_at = nullptr;
  const call_site* freed_at = nullptr;

  /// What its guards hold; 0 where they were never written.
  std::uint16_t guard_pattern = 0;
  /// A graph, or a stream that can't be fenced at will, may use it. Only the core can tell when
  /// that ends, so it gets the block at the free, and nothing is written over it.
  bool skips_quarantine = false;
  bool is_freed = false;
  bool is_poisoned = false;
  bool overrun_reported = false;

  /// Named by `use_on`, and not yet known to the core.
  std::vector<CUstream> other_users;
  /// While it lives, the writing of its guards. After the free, all its uses.
  std::vector<shared_fence> fences;
};

using shared_block = std::shared_ptr<guarded_block>;

/// " at " and the site, or nothing for null.
[[nodiscard]] std::string at(const call_site* site);

}  // namespace millpond::checking
