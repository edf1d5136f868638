// The pool's members that take live pages off the device and bring them back.

#include <stdexcept>

#include "driver/device.hpp"
#include "order/capture_gate.hpp"
#include "pool/backing/mapped_backing.hpp"
#include "pool/neighbours.hpp"
#include "pool/placement/placer.hpp"
#include "pool/pool.hpp"
#include "support/scope_exit.hpp"

namespace millpond {
namespace {

bool is_about_a_capture(const cuda_error& error) noexcept {
  return error.code() >= CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED &&
         error.code() <= CUDA_ERROR_CAPTURED_EVENT;
}

[[noreturn]] void refuse_while_imported(const char* deed) {
  throw std::logic_error{std::string{"memory can't "} + deed +
                         " while another process has imported some of it, since that would go on "
                         "using the old pages. Have it drop its tensors or buffers first"};
}

std::size_t total_bytes(std::span<const extent> parts) noexcept {
  std::size_t bytes = 0;
  for (const extent& each : parts) bytes += each.bytes;
  return bytes;
}

}  // namespace

mapped_backing& pool::mapped() {
  if (mapped_backing* const pages = the_.memory->mapped()) return *pages;
  throw std::invalid_argument{
      "memory can leave the device only on the backend virtual_memory, and this pool has chunks"};
}

// Afterwards no work that was queued uses the pool's memory, and all that was freed is clean.
void pool::quiesce(const char* deed, central_lock& lock) {
  const auto refuse = [deed] {
    throw std::logic_error{std::string{deed} +
                           " must wait for the device, which a graph capture doesn't allow"};
  };
  const std::vector<device_id> readers = mapped().parts().readers;
  for (const stream_cache* each : the_.streams.in_use()) {
    the_.contexts.add_context(each->fences().context());
  }
  try {
    for (const device_id reader : readers) {
      const std::unique_lock gate = lock.without([&] { return pass_capture_gate(reader); });
      if (!gate) refuse();
      if (reader == the_.device) {
        the_.contexts.synchronize(true, lock);
      } else {
        lock.without([&] { driver::synchronize(driver::primary_context(reader)); });
      }
    }
  } catch (const cuda_error& error) {
    if (is_about_a_capture(error)) refuse();
    throw;
  }
  the_.freed.flush_all();
  the_.freed.collect();
}

// Sleep and wake

void pool::begin_sleep(bool keep) {
  const deferred_faults faults;
  const std::lock_guard step{sleep_step_};
  central_lock lock{central_};
  sleeper& sleep = mapped().sleep();
  quiesce("a sleep", lock);
  try {
    const backing::turn turn = the_.memory->take_turn(lock);
    the_.memory->release(0, 0, lock);
    mapped().release_all(page_state::on_host, lock);
    if (the_.freed.holds()->open != 0) refuse_while_imported("sleep");
    migration::show_hidden(mapped().parts(), lock);
    sleep.begin(lock);
  } catch (const driver::refusal& refusal) {
    throw cuda_error{CUDA_ERROR_OUT_OF_MEMORY, refusal.what()};
  }
  if (!keep) return;
  for (;;) {
    try {
      return sleep.save(lock);
    } catch (const driver::refusal& refusal) {
      if (lock.without(trim_host_pools) != 0) continue;
      out_of_memory_figures figures;
      figures.requested_bytes = total_bytes(sleep.in_use());
      figures.upstream_message = std::string{"a sleep needs it on the host: "} + refusal.what();
      throw out_of_memory{out_of_memory_reason::upstream, std::move(figures)};
    }
  }
}

void pool::give_up_pages() {
  const deferred_faults faults;
  const std::lock_guard step{sleep_step_};
  central_lock lock{central_};
  const backing::turn turn = the_.memory->take_turn(lock);
  mapped().sleep().unmap(lock);
}

void pool::restore() {
  const deferred_faults faults;
  const std::lock_guard step{sleep_step_};
  central_lock lock{central_};
  sleeper& sleep = mapped().sleep();
  drop_freed_in_sleep(lock);
  std::unique_ptr<copy_queue> copies;
  insist(lock, sleep.unmapped_bytes(), {}, [&](shortage& why) {
    const backing::turn turn = the_.memory->take_turn(lock);
    try {
      if (!mapped().can_have(sleep.unmapped_bytes(), why, lock)) return false;
      copies = sleep.map(lock);
      return true;
    } catch (const driver::refusal& refusal) {
      why = the_.books.refused(refusal.what());
      return false;
    }
  });
  if (copies != nullptr) lock.without([&] { std::exchange(copies, nullptr)->await(); });
}

void pool::end_sleep() noexcept {
  const deferred_faults faults;
  const std::lock_guard step{sleep_step_};
  central_lock lock{central_};
  const backing::turn turn = the_.memory->take_turn(lock);
  if (mapped_backing* const pages = the_.memory->mapped()) pages->sleep().end();
  the_.growth.start_over(the_.live_bytes());
  the_.lifetimes.update_quota();
}

void pool::release_copy() {
  const deferred_faults faults;
  const std::lock_guard step{sleep_step_};
  central_lock lock{central_};
  if (moves_pages() && !mapped().sleep().is_asleep()) mapped().sleep().shrink_copy(true, lock);
}

void pool::release_freed_in_sleep() {
  const deferred_faults faults;
  // Its holder may be asking this thread's pool for memory.
  const std::unique_lock step{sleep_step_, std::try_to_lock};
  central_lock lock{central_};
  if (!step || !moves_pages() || !mapped().sleep().is_at_rest()) return;
  drop_freed_in_sleep(lock);
  mapped().sleep().shrink_copy(false, lock);
}

void pool::drop_freed_in_sleep(central_lock& lock) {
  const backing::turn turn = the_.memory->take_turn(lock);
  the_.contexts.assume_idle();
  the_.freed.flush_all();
  the_.freed.collect();
  mapped().release_all(page_state::asleep, lock);
}

// Migration

std::vector<std::uintptr_t> pool::take_blocks_at(std::set<std::uintptr_t>& addresses) {
  std::vector<std::uintptr_t> found;
  const auto look_at = [&](const block& live) {
    const auto first = addresses.lower_bound(live.address());
    const auto last = addresses.lower_bound(live.address() + live.requested());
    if (first == last) return;
    found.push_back(live.address());
    addresses.erase(first, last);
  };
  if (addresses.empty()) return found;
  const central_lock lock{central_};
  for (stream_cache* each : the_.streams.in_use()) {
    const std::lock_guard locked{*each};
    std::ranges::for_each(each->list_live(), look_at);
  }
  for (const auto& [address, each] : the_.tracked.all()) look_at(each.entry);
  return found;
}

std::size_t pool::migrate(const std::vector<std::uintptr_t>* blocks, page_state target) {
  central_lock lock{central_};
  std::ignore = mapped();
  std::vector<std::uintptr_t> all;
  if (blocks == nullptr) {
    for (stream_cache* each : the_.streams.in_use()) {
      const std::lock_guard locked{*each};
      the_.tracked.track_all(*each);
    }
    for (const auto& [address, each] : the_.tracked.all()) all.push_back(address);
  }
  const std::vector<std::uintptr_t>& moving = blocks != nullptr ? *blocks : all;
  // Other threads may free some meanwhile, and get their addresses again.
  const auto for_each_moving = [&](auto visit) {
    for (const std::uintptr_t address : moving) {
      tracked_block* const each = the_.tracked.find(address);
      if (each != nullptr && each->is_migrating) visit(*each);
    }
  };
  std::size_t arrived = 0;
  {
    const scope_exit settle{[&] {
      for_each_moving([&](tracked_block& each) {
        each.is_migrating = false;
        the_.tracked.set_host_bytes(each, the_.host_bytes_of(each.entry));
        arrived += target == page_state::on_host ? each.host_bytes
                                                 : each.entry.requested() - each.host_bytes;
      });
      the_.growth.start_over(the_.live_bytes());
    }};
    std::size_t bytes = 0;
    for (const std::uintptr_t address : moving) {
      if (tracked_block* const each = the_.tracked.track(address)) {
        each->is_migrating = true;
        bytes += target == page_state::on_host ? each->entry.requested() - each->host_bytes
                                               : each->host_bytes;
      }
    }
    quiesce("moving memory to the host or back", lock);

    const migration::selection pieces = [&] {
      std::unordered_set<range_id> found;
      const auto add = [&](const range_id& whole) {
        for (const range_id piece : mapped().views()->pieces_of(whole)) found.insert(piece);
      };
      for_each_moving([&](const tracked_block& each) { add(each.entry.range); });
      if (blocks != nullptr) return found;
      // Also what graphs hold; but no other taken range, which a free may be putting in a cache.
      the_.freed.deferred().for_each([&](const deferred_free& each) { add(each.range); });
      the_.ranges.for_each([&](range_id id, const range& each) {
        if (each.owner != owner_id::taken) found.insert(id);
      });
      return found;
    };
    const attempt move = [&](shortage& why) {
      const backing::turn turn = the_.memory->take_turn(lock);
      if (target == page_state::on_host) {
        bool is_imported = blocks == nullptr && the_.freed.holds()->open != 0;
        for_each_moving([&](const tracked_block& each) { is_imported |= !each.imports.expired(); });
        if (is_imported) refuse_while_imported("move");
      }
      return mapped().migrate(pieces, target, why, lock);
    };
    const auto make_room_on_host = [this] {
      return trim_neighbours(*this, effort::await_fences, true, true) + trim_host_pools() != 0;
    };
    if (target == page_state::on_device) {
      insist(lock, bytes, {}, move);
    } else if (shortage why; !move(why) && !(lock.without(make_room_on_host) && move(why))) {
      fail(lock, bytes, why);
    }
  }
  return arrived;
}

}  // namespace millpond
