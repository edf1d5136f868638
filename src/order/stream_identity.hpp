#pragma once

#include <cstdint>

#include "driver/stream.hpp"

namespace millpond {

/// Unlike a handle, an id is never reused.
enum class stream_id : std::uint64_t { none = ~std::uint64_t{0} };

/// Tells a pool's streams apart.
class stream_identity {
 public:
  /// The default-stream handles mean those of `home`; where it is null, the caller's.
  explicit stream_identity(CUcontext home) noexcept : home_{home} {}

  /// `none` while the stream captures.
  [[nodiscard]] stream_id id_of(CUstream stream) const {
    if (driver::is_default_stream(stream)) [[unlikely]] {
      return id_of_default(stream);
    }
    return id_of_any(stream);
  }

  [[nodiscard]] CUcontext context_of(CUstream stream) const;

  /// The context of the default-stream handles, for this thread, now.
  [[nodiscard]] CUcontext default_context() const;

  [[nodiscard]] bool is_home(CUcontext context) const noexcept { return context == home_; }

  /// Whether the context is sure to be there at a later trim.
  [[nodiscard]] bool is_lasting(CUcontext context) const;

  /// Stands for streams of the context that can't be identified, and so never be fenced.
  [[nodiscard]] static stream_id unknown_in(CUcontext context) noexcept;

 private:
  static stream_id id_of_any(CUstream stream) {
    if (driver::is_capturing(stream)) [[unlikely]] {
      return stream_id::none;
    }
    return stream_id{driver::id_of(stream)};
  }
  [[nodiscard]] stream_id id_of_default(CUstream stream) const;

  CUcontext home_;
};

}  // namespace millpond
