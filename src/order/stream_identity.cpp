#include "order/stream_identity.hpp"

#include "driver/scopes.hpp"

namespace millpond {
namespace {

// The driver counts its ids up from zero, which leaves the top bits to us.
stream_id made_up_id(unsigned top_bits, CUcontext context) noexcept {
  return stream_id{std::uint64_t{top_bits} << 62 | reinterpret_cast<std::uintptr_t>(context) >> 4};
}

}  // namespace

CUcontext stream_identity::context_of(CUstream stream) const {
  return driver::is_default_stream(stream) ? default_context() : driver::context_of(stream);
}

CUcontext stream_identity::default_context() const {
  if (home_ != nullptr) return home_;
  CUcontext current = driver::current_context();
  return current != nullptr ? current : driver::primary_context(device_id{0});
}

bool stream_identity::is_lasting(CUcontext context) const {
  if (home_ != nullptr) return is_home(context);
  const driver::context_scope scope{context};
  return context == driver::primary_context(current_device());
}

stream_id stream_identity::unknown_in(CUcontext context) noexcept { return made_up_id(1, context); }

stream_id stream_identity::id_of_default(CUstream stream) const {
  // The legacy stream never captures and is never destroyed, so there is nothing to ask.
  if (stream == CU_STREAM_LEGACY) return made_up_id(2, default_context());
  const driver::context_scope scope{default_context()};
  return id_of_any(stream);
}

}  // namespace millpond
