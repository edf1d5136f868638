#pragma once

#include <array>
#include <cstddef>
#include <map>
#include <memory>
#include <vector>

namespace millpond::simulator {

using byte_pair = std::array<std::byte, 2>;

/// Bytes that repeat `fill`, or else those at `data`, which never change.
struct byte_run {
  std::size_t bytes = 0;
  byte_pair fill{};
  std::shared_ptr<const std::byte> data;

  [[nodiscard]] static byte_run copy_of(const std::byte* source, std::size_t bytes);
  [[nodiscard]] byte_run slice(std::size_t offset, std::size_t length) const;
  void copy_to(std::byte* target) const;
};

using byte_runs = std::vector<byte_run>;

/// What a page of device memory holds. Only bytes that came from the host take up room.
class sparse_contents {
 public:
  sparse_contents();

  /// Appends to `into`.
  void read(std::size_t offset, std::size_t bytes, byte_runs& into) const;
  void write(std::size_t offset, const byte_run& run);

 private:
  using run_map = std::map<std::size_t, byte_run>;

  run_map::iterator split(std::size_t offset);

  run_map runs_;  // They tile all offsets.
};

}  // namespace millpond::simulator
