#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

namespace millpond {

/// A text that is kept once and never destroyed, so that an event needs only its address.
struct label {
  /// Printable, and of bounded length.
  std::string text;
  /// The same as a cell of a trace.
  std::string cell;
};

/// The longest text of a label, before it is made printable.
inline constexpr std::size_t max_label_bytes = 1000;

/// Null for an empty text. Beyond `interned<>::capacity` labels, all new texts share one. Throws
/// `std::bad_alloc`.
[[nodiscard]] const label* label_of(std::string_view text);

/// A map that only grows, up to a bound. It has no lock, so a forked child can use it too. As a
/// global it takes memory only where it is touched.
template <class Key, class Value, class Hash = std::hash<Key>>
class interned {
 public:
  static constexpr std::size_t capacity = 50'000;

  /// The key's value, which `make` gives the first time; or null if there is no room for it.
  template <class Lookup, class Make>
  const Value* find(const Lookup& key, Make make) {
    constexpr std::size_t golden_ratio = 0x9e3779b97f4a7c15;
    std::unique_ptr<entry> made;
    for (std::size_t at = Hash{}(key)*golden_ratio >> (64 - slot_bits);; ++at) {
      std::atomic<entry*>& slot = slots_[at % slots_.size()];
      entry* found = slot.load(std::memory_order_acquire);
      if (found == nullptr) {
        if (size_ >= capacity) return nullptr;
        if (made == nullptr) made.reset(new entry{Key{key}, make()});
        if (slot.compare_exchange_strong(found, made.get())) {
          ++size_;
          return &made.release()->value;
        }
      }
      if (found->key == key) return &found->value;
    }
  }

 private:
  static constexpr unsigned slot_bits = 16;

  struct entry {
    Key key;
    Value value;
  };

  std::array<std::atomic<entry*>, std::size_t{1} << slot_bits> slots_{};
  std::atomic<std::size_t> size_{0};
};

}  // namespace millpond
