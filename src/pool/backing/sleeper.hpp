#pragma once

#include "pool/backing/host_copy.hpp"
#include "pool/backing/mapped_parts.hpp"

namespace millpond {

/// Takes all of a pool's device pages away, and brings them back. Their addresses, views and ranges
/// stay, and host pages are left alone. A step that has failed can be repeated.
///
/// A sleep is `begin`, `save` and `unmap`. A wake is `map`, a wait for its copies, and `end`.
/// Nothing is allocated in between. Calls need the central lock, and one thread makes them at a
/// time.
class sleeper {
 public:
  explicit sleeper(const mapped_parts& parts) noexcept
      : the_{parts}, copy_{parts.readers.front()} {}

  [[nodiscard]] std::size_t saved_bytes() const noexcept { return copy_.bytes(); }
  /// From `begin` to `end`.
  [[nodiscard]] bool is_asleep() const noexcept { return is_asleep_; }
  /// From `unmap` to `map`, when no copy is under way.
  [[nodiscard]] bool is_at_rest() const noexcept { return is_at_rest_; }
  /// What `map` needs.
  [[nodiscard]] std::size_t unmapped_bytes() const noexcept;

  // These four need the backing's turn.
  void begin(central_lock& lock);
  void unmap(central_lock& lock);
  /// Gives the copies that bring the contents back, or null if no page sleeps. Throws
  /// `driver::refusal`.
  [[nodiscard]] std::unique_ptr<copy_queue> map(central_lock& lock);
  /// All pages are mapped.
  void end() noexcept;

  // These two take long, and so run without it.
  /// Throws `driver::refusal`.
  void save(central_lock& lock);
  /// Gives back all of the copy, or only what no block needs any more.
  void shrink_copy(bool wholly, central_lock& lock);

  /// The bytes of sleeping pages that are not idle.
  [[nodiscard]] std::vector<extent> in_use() const;

 private:
  template <class Change>
  void change_memory(central_lock& lock, Change change);

  const mapped_parts the_;
  host_copy copy_;
  bool is_asleep_ = false;
  bool is_at_rest_ = false;
};

}  // namespace millpond
