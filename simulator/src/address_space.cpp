#include "address_space.hpp"

#include <iterator>

namespace millpond::simulator {
namespace {

// Below where Linux puts heaps and stacks, so that no host pointer passes for a device pointer.
constexpr std::uintptr_t first_address = std::uintptr_t{1} << 40;
constexpr std::uintptr_t end_address = std::uintptr_t{80} << 40;

}  // namespace

address_space::address_space() { add(first_address, end_address - first_address); }

bool address_space::contains(std::uintptr_t address) {
  return address >= first_address && address < end_address;
}

std::optional<std::uintptr_t> address_space::take(std::size_t bytes, std::size_t alignment) {
  for (auto gap = gaps_by_size_.lower_bound({bytes, 0}); gap != gaps_by_size_.end(); ++gap) {
    const auto [size, start] = *gap;
    const std::size_t padding = (0 - start) & (alignment - 1);
    if (padding > size - bytes) continue;
    remove(gaps_.find(start));
    add(start, padding);
    add(start + padding + bytes, size - padding - bytes);
    return start + padding;
  }
  return std::nullopt;
}

void address_space::give_back(std::uintptr_t address, std::size_t bytes) {
  if (const auto next = gaps_.find(address + bytes); next != gaps_.end()) {
    bytes += next->second;
    remove(next);
  }
  if (const auto next = gaps_.lower_bound(address); next != gaps_.begin()) {
    const auto previous = std::prev(next);
    if (previous->first + previous->second == address) {
      address = previous->first;
      bytes += previous->second;
      remove(previous);
    }
  }
  add(address, bytes);
}

void address_space::add(std::uintptr_t address, std::size_t bytes) {
  if (bytes == 0) return;
  gaps_.emplace(address, bytes);
  gaps_by_size_.emplace(bytes, address);
}

void address_space::remove(gap_map::iterator gap) {
  gaps_by_size_.erase({gap->second, gap->first});
  gaps_.erase(gap);
}

}  // namespace millpond::simulator
