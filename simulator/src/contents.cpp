#include "contents.hpp"

#include <algorithm>
#include <cstring>
#include <iterator>
#include <limits>

#include <millpond_simulator/control.hpp>

namespace millpond::simulator {

byte_run byte_run::copy_of(const std::byte* source, std::size_t bytes) {
  const auto copy = std::make_shared<std::vector<std::byte>>(source, source + bytes);
  return {bytes, {}, {copy, copy->data()}};
}

byte_run byte_run::slice(std::size_t offset, std::size_t length) const {
  if (data == nullptr) return {length, {fill[offset % 2], fill[1 - offset % 2]}, nullptr};
  return {length, {}, {data, data.get() + offset}};
}

void byte_run::copy_to(std::byte* target) const {
  if (data == nullptr) {
    std::memcpy(target, fill.data(), std::min(bytes, fill.size()));
    for (std::size_t done = fill.size(); done < bytes; done *= 2) {
      std::memcpy(target + done, target, std::min(done, bytes - done));
    }
  } else {
    std::memcpy(target, data.get(), bytes);
  }
}

sparse_contents::sparse_contents() {
  constexpr std::byte unwritten{unwritten_byte};
  runs_[0] = {std::numeric_limits<std::size_t>::max(), {unwritten, unwritten}, nullptr};
}

void sparse_contents::read(std::size_t offset, std::size_t bytes, byte_runs& into) const {
  for (auto at = std::prev(runs_.upper_bound(offset)); bytes != 0; ++at) {
    const std::size_t skipped = offset - at->first;
    const std::size_t length = std::min(bytes, at->second.bytes - skipped);
    into.push_back(at->second.slice(skipped, length));
    offset += length;
    bytes -= length;
  }
}

void sparse_contents::write(std::size_t offset, const byte_run& run) {
  const auto first = split(offset);
  runs_.erase(std::next(first), split(offset + run.bytes));
  first->second = run;
}

sparse_contents::run_map::iterator sparse_contents::split(std::size_t offset) {
  const auto next = runs_.upper_bound(offset);
  const auto holder = std::prev(next);
  const std::size_t kept = offset - holder->first;
  if (kept == 0) return holder;
  const auto rest =
      runs_.emplace_hint(next, offset, holder->second.slice(kept, holder->second.bytes - kept));
  holder->second.bytes = kept;
  return rest;
}

}  // namespace millpond::simulator
