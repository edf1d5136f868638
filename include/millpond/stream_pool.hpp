#pragma once

#include <atomic>
#include <cstddef>
#include <stdexcept>
#include <vector>

#include <millpond/stream.hpp>

namespace millpond {

/// Owns a fixed number of one device's non-blocking streams, and lends them in turn. Any thread may
/// call any member, under any current device. A stream that was lent dies with the pool.
class stream_pool {
 public:
  /// Throws `std::invalid_argument` for no streams or an unknown device, or `cuda_error`.
  explicit stream_pool(std::size_t size = 16, device_id device = current_device()) {
    if (size == 0) throw std::invalid_argument{"a stream pool needs at least one stream"};
    streams_.reserve(size);
    while (streams_.size() < size) streams_.emplace_back(device);
  }

  /// The next in turn. Others may be using it too.
  [[nodiscard]] stream_ref get_stream() const noexcept {
    return get_stream(next_.fetch_add(1, std::memory_order_relaxed));
  }
  /// Always the same stream for the same key.
  [[nodiscard]] stream_ref get_stream(std::size_t key) const noexcept {
    return streams_[key % streams_.size()];
  }

  [[nodiscard]] std::size_t size() const noexcept { return streams_.size(); }
  [[nodiscard]] device_id device() const noexcept { return streams_.front().device(); }

  /// Waits for every stream. Throws `cuda_error`.
  void synchronize() const {
    for (const stream& each : streams_) each.synchronize();
  }

 private:
  std::vector<stream> streams_;
  mutable std::atomic<std::size_t> next_{0};
};

}  // namespace millpond
