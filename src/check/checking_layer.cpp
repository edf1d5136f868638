#include "check/checking_layer.hpp"

#include <algorithm>
#include <cstdlib>
#include <utility>
#include <vector>

#include "driver/device.hpp"

namespace millpond::checking {
namespace {

// Other threads can keep filling the quarantine that this one empties.
constexpr std::size_t spare_rounds = 64;

/// An exit from a signal handler may find locks held by the call that it interrupted.
struct call_in_progress {
  call_in_progress() noexcept { ++on_this_thread; }
  call_in_progress(const call_in_progress&) = delete;
  call_in_progress& operator=(const call_in_progress&) = delete;
  ~call_in_progress() { --on_this_thread; }

  static inline constinit thread_local unsigned on_this_thread = 0;
};

struct checker_list {
  std::mutex mutex;
  std::vector<std::shared_ptr<checker>> members;
};

std::vector<std::shared_ptr<checker>> all_checkers();

// The default pools are never destroyed, so the exit is their end. This is registered after the
// driver's handler, and so runs before it.
void check_at_exit() noexcept {
  if (driver::closed() || call_in_progress::on_this_thread != 0) return;
  try {
    for (const auto& each : all_checkers()) each->check_finally(checker::ending::of_process);
  } catch (...) {
    report_current_exception();
  }
}

// Never destroyed: that would call CUDA at exit.
checker_list& the_checkers() {
  static auto* const list = [] {
    if (std::atexit(check_at_exit) != 0) throw std::bad_alloc{};
    return new checker_list;
  }();
  return *list;
}

std::vector<std::shared_ptr<checker>> all_checkers() {
  const std::lock_guard lock{the_checkers().mutex};
  return the_checkers().members;
}

// Those whose quarantines could make up for the lack, `own` first.
std::vector<std::shared_ptr<checker>> donors(const std::shared_ptr<checker>& own,
                                             const out_of_memory& error) {
  std::vector<std::shared_ptr<checker>> found{own};
  if (error.reason() == out_of_memory_reason::limit) return found;
  for (const auto& other : all_checkers()) {
    if (other != own && other->device() == own->device()) found.push_back(other);
  }
  return found;
}

}  // namespace

checking_layer::checking_layer(std::unique_ptr<pool_layer> below, const open_pool& home,
                               const settings& chosen, call_sites sites,
                               std::shared_ptr<annotated_chunks> names)
    : outer_layer{std::move(below)},
      checker_{std::make_shared<checker>(inner(), home, chosen, std::move(names))},
      sites_{sites} {
  const std::lock_guard lock{the_checkers().mutex};
  the_checkers().members.push_back(checker_);
}

checking_layer::~checking_layer() {
  // Once the driver is closed, the list keeps the checker from being destroyed.
  if (driver::closed()) return;
  const call_in_progress call;
  checker_->check_finally(checker::ending::of_pool);
  const std::lock_guard lock{the_checkers().mutex};
  std::erase(the_checkers().members, checker_);
}

template <class Request>
auto checking_layer::with_room(std::optional<stream_ref> stream, std::size_t bytes,
                               Request request) {
  // Unknown at the first refusal, which is therefore always tried again.
  std::optional<std::uint64_t> releases_before;
  std::size_t most_rounds = spare_rounds;
  for (std::size_t round = 0;; ++round) {
    try {
      return request();
    } catch (const out_of_memory& error) {
      if (round == most_rounds) throw;
      make_room(stream, bytes, error);
      std::uint64_t releases = 0;
      for (const auto& each : donors(checker_, error)) {
        const checker::figures now = each->count();
        releases += now.releases;
        if (round == 0) most_rounds += now.quarantined_blocks;
      }
      // Another thread may have been the one to empty a quarantine.
      if (std::exchange(releases_before, releases) == releases) throw;
    }
  }
}

void* checking_layer::allocate(const block_request& request) {
  if (request.bytes == 0) return nullptr;
  driver::require_open();
  const call_in_progress call;
  block_request outer = request;
  const std::size_t offset = std::max(guard_bytes, request.alignment);
  // The core refuses the others, so that no sum wraps.
  if (request.bytes <= block::max_bytes && request.alignment <= block::max_bytes) {
    outer.bytes = offset + round_up(request.bytes, guard_bytes) + guard_bytes;
  }
  void* base = nullptr;
  try {
    base = with_room(outer.way.stream(), outer.bytes, [&] { return inner().allocate(outer); });
  } catch (const out_of_memory& error) {
    const checker::figures now = checker_->count();
    out_of_memory_figures figures = error.figures();
    figures.requested_bytes = request.bytes;
    figures.live_bytes = now.live_bytes;
    figures.pending_bytes += now.quarantined_bytes;
    throw out_of_memory{error.reason(), std::move(figures)};
  }
  return checker_->adopt(request, base, offset);
}

void checking_layer::make_room(std::optional<stream_ref> stream, std::size_t bytes,
                               const out_of_memory& error) {
  const std::size_t capacity =
      std::min(error.figures().limit.value_or(unlimited), driver::total_bytes(checker_->device()));
  if (bytes > surplus(capacity, checker_->count().live_bytes)) return;

  // A wait might never end, so it comes last.
  for (const bool may_wait : {false, true}) {
    for (const auto& each : donors(checker_, error)) {
      const std::uint64_t releases = each->count().releases;
      each->make_room(each == checker_ ? stream : std::nullopt, may_wait);
      if (each->count().releases != releases) return;
    }
  }
}

void checking_layer::deallocate(stream_ref stream, void* pointer, std::size_t bytes,
                                std::size_t /*alignment*/) noexcept {
  if (pointer == nullptr || driver::closed()) return;
  const call_in_progress call;
  try {
    checker_->deallocate(stream.get(), pointer, bytes, capture_site(sites_));
  } catch (...) {
    report_current_exception(pointer);
  }
}

void checking_layer::use_on(const void* pointer, stream_ref stream) {
  if (pointer == nullptr) return;
  driver::require_open();
  const call_in_progress call;
  checker_->use_on(pointer, stream.get());
}

void checking_layer::set_limit(std::optional<std::size_t> limit) {
  const call_in_progress call;
  if (limit && inner().usage().held_bytes > *limit) checker_->check_all(true);
  inner().set_limit(limit);
}

void checking_layer::reserve(std::size_t bytes) {
  driver::require_open();
  const call_in_progress call;
  with_room(std::nullopt, surplus(bytes, checker_->count().live_bytes),
            [&] { inner().reserve(bytes); });
}

std::size_t checking_layer::trim(std::size_t keep) {
  const call_in_progress call;
  checker_->check_all(inner().usage().held_bytes > keep);
  const std::size_t released = inner().trim(keep);
  checker_->poll();
  return released;
}

pool_usage checking_layer::usage() {
  const call_in_progress call;
  pool_usage usage = inner().usage();
  checker_->poll();
  const checker::figures now = checker_->count();
  usage.live_blocks = now.live_blocks;
  usage.live_bytes = now.live_bytes;
  usage.pending_bytes += now.quarantined_bytes;
  return usage;
}

}  // namespace millpond::checking
