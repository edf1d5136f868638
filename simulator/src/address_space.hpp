#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <utility>

namespace millpond::simulator {

/// Hands out device addresses. Like the driver, it gives freed ones out again.
class address_space {
 public:
  address_space();

  /// Whether the address is in the range that is handed out, in use or not.
  [[nodiscard]] static bool contains(std::uintptr_t address);

  /// `alignment` is a power of two.
  std::optional<std::uintptr_t> take(std::size_t bytes, std::size_t alignment);
  void give_back(std::uintptr_t address, std::size_t bytes);

 private:
  using gap_map = std::map<std::uintptr_t, std::size_t>;

  void add(std::uintptr_t address, std::size_t bytes);
  void remove(gap_map::iterator gap);

  gap_map gaps_;
  std::set<std::pair<std::size_t, std::uintptr_t>> gaps_by_size_;
};

}  // namespace millpond::simulator
