#include <stdexcept>

#include "pool/pool.hpp"

namespace millpond {
namespace {

/// Calls `end(pool)` when it dies, if the pool is still there.
template <class End>
class token {
 public:
  explicit token(End end) : end_{end} {}
  token(const token&) = delete;
  token& operator=(const token&) = delete;
  ~token() {
    if (driver::closed()) return;
    if (const std::shared_ptr<pool> alive = owner.lock()) end_(*alive);
  }

  /// Set once the promise is in force.
  std::weak_ptr<pool> owner;

 private:
  End end_;
};

template <class End>
std::shared_ptr<token<End>> make_token(End end) {
  return std::make_shared<token<End>>(end);
}

}  // namespace

std::shared_ptr<void> pool::declare(CUstream stream) {
  driver::require_open();
  if (stream == CU_STREAM_PER_THREAD) {
    throw std::invalid_argument{"the per-thread stream can't be declared: it is one per thread"};
  }
  const stream_id id = stock_.identity.id_of(stream);
  if (id == stream_id::none)
    throw std::invalid_argument{"a stream can't be declared while it captures"};

  const pool_lock lock{stock_.lock};
  lane& declared = stock_.lane_of(id, stream);
  auto result = make_token([&declared](pool& owner) { owner.end_declaration(declared); });
  ++declared.declarations;
  update_trust(declared);
  stock_.lanes.advertise(declared);
  result->owner = weak_from_this();
  return result;
}

std::shared_ptr<void> pool::announce_capture() {
  driver::require_open();
  auto result = make_token([](pool& owner) { owner.end_announcement(); });
  const pool_lock lock{stock_.lock};
  ++announcements_;
  result->owner = weak_from_this();
  for (lane* each : stock_.lanes.bound()) update_trust(*each);
  return result;
}

void pool::end_declaration(lane& declared) noexcept {
  const pool_lock lock{stock_.lock};
  // Closing the pool has ended them all.
  if (declared.declarations == 0) return;
  --declared.declarations;
  update_trust(declared);
}

void pool::end_announcement() noexcept {
  const pool_lock lock{stock_.lock};
  --announcements_;
  for (lane* each : stock_.lanes.bound()) update_trust(*each);
}

void pool::update_trust(lane& each) noexcept {
  const bool trusted = each.declarations != 0 && announcements_ == 0;
  const std::lock_guard locked{each.lock};
  if (trusted == each.on_demand) return;
  each.on_demand = trusted;
  const bool is_home = stock_.identity.is_home(each.fences.context());
  if (each.name.handle != CU_STREAM_LEGACY) each.direct = trusted ? each.name.handle : nullptr;
  stock_.set_young(each, !trusted || !is_home);
  if (trusted) return;
  try {
    // The last moment at which it is sure to be alive, and not to capture.
    each.fence(fence_timing::late);
  } catch (...) {
    report_current_exception();
  }
}

}  // namespace millpond
