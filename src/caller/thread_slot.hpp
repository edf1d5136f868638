#pragma once

#include <cstddef>
#include <cstdint>

// A slot is a small number that one live thread has to itself, and that is reused after it.
namespace millpond {

inline constexpr std::size_t slot_count = 256;
/// For a thread that found every slot taken, or that has given its slot back and is exiting.
inline constexpr std::size_t no_slot = slot_count;

namespace detail {

inline constexpr std::size_t unclaimed_slot = no_slot + 1;
inline constinit thread_local std::size_t slot_of_thread = unclaimed_slot;

std::size_t claim_slot() noexcept;

}  // namespace detail

[[nodiscard]] inline std::size_t own_slot() noexcept {
  const std::size_t slot = detail::slot_of_thread;
  return slot != detail::unclaimed_slot ? slot : detail::claim_slot();
}

/// No slot from this one on has been claimed yet.
[[nodiscard]] std::size_t slots_used() noexcept;

/// Names the thread that made it, and keeps its slot from being reused.
class thread_mark {
 public:
  thread_mark() noexcept;
  thread_mark(const thread_mark&) = delete;
  thread_mark& operator=(const thread_mark&) = delete;
  ~thread_mark();

  [[nodiscard]] std::size_t slot() const noexcept { return slot_; }
  [[nodiscard]] bool is_this_thread() const noexcept;

 private:
  std::size_t slot_;
  std::uint64_t serial_;
};

}  // namespace millpond
