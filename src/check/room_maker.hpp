#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include <millpond/errors.hpp>
#include <millpond/stream_ref.hpp>

namespace millpond::checking {

class checker;

/// Empties a device's quarantines, a step at a time, for one request that has been refused.
class room_maker {
 public:
  /// `own` is null for a pool that is not checked.
  room_maker(device_id device, std::size_t bytes, checker* own = nullptr,
             std::optional<stream_ref> stream = {}) noexcept
      : device_{device}, bytes_{bytes}, own_{own}, stream_{stream} {}

  /// False once another try can't help.
  [[nodiscard]] bool give_way(const out_of_memory& error);

 private:
  device_id device_;
  std::size_t bytes_;
  checker* own_;
  std::optional<stream_ref> stream_;
  /// Unknown at the first refusal.
  std::optional<std::uint64_t> releases_;
  std::size_t rounds_left_ = 0;
};

/// Runs the request, and again while a quarantine has anything to give.
template <class Request>
auto with_room(room_maker room, Request request) {
  for (;;) {
    try {
      return request();
    } catch (const out_of_memory& error) {
      if (!room.give_way(error)) throw;
    }
  }
}

}  // namespace millpond::checking
