#include "adaptors/meter.hpp"

#include <algorithm>
#include <limits>
#include <span>
#include <thread>

#include "driver/driver.hpp"

#include "support/spin_lock.hpp"

namespace millpond {
namespace {

// A thread keeps its share through this many pauses without allocating.
constexpr std::uint64_t idle_pauses = 4;

// Frees first, so that only the end result can make a peak.
void add(counter& target, std::uint64_t allocated, std::uint64_t freed) noexcept {
  target -= static_cast<std::int64_t>(freed);
  target += static_cast<std::int64_t>(allocated);
}

std::uint64_t room(const counter& figures) noexcept {
  return static_cast<std::uint64_t>(figures.peak) - static_cast<std::uint64_t>(figures.value);
}

}  // namespace

meter::pause::pause(meter& owner) noexcept : owner_{owner}, real_{!owner.frozen()} {
  if (!real_) return;
  for (unsigned round = 0; !owner_.try_pause(); ++round) back_off(round);
  owner_.update_gauges();
}

meter::pause::~pause() {
  if (real_) owner_.set_ceilings_and_resume();
}

bool meter::frozen() const noexcept { return driver::closed() && getpid() != process_; }

void meter::get_under_ceiling(const ledger& own) noexcept {
  if (frozen()) return;
  for (unsigned round = 0; paused_.load() || own.over_ceiling(); ++round) {
    if (own.over_ceiling() && try_pause()) {
      update_gauges();
      return set_ceilings_and_resume();
    }
    back_off(round);
  }
}

void meter::wait_for_pause() const noexcept {
  for (unsigned round = 0; paused_.load() && !driver::closed(); ++round) back_off(round);
}

void meter::count_directly(std::size_t bytes, bool allocation) noexcept {
  if (driver::closed()) return;
  const pause paused{*this};
  for (gauge* const each : gauges_) {
    if (each->thread && !each->thread->is_this_thread()) continue;
    add(each->bytes, allocation ? bytes : 0, allocation ? 0 : bytes);
    add(each->allocations, allocation ? 1 : 0, allocation ? 0 : 1);
  }
}

// Versions only grow, so the same sum before and after means that nothing was entered between.
void meter::read_ledgers() noexcept {
  for (unsigned round = 0;; back_off(round++)) {
    slots_read_ = slots_used();
    std::uint64_t versions = 0;
    bool whole = true;
    const auto read = [&](const column& each) {
      const std::uint64_t version = each.version;
      versions += version;
      whole = whole && version % 2 == 0;
      return each.sum.load();
    };
    for (std::size_t slot = 0; slot < slots_read_; ++slot) {
      accounts_[slot].latest = {read(ledgers_[slot].allocated), read(ledgers_[slot].freed)};
    }
    for (const ledger& each : std::span{ledgers_}.first(slots_used())) {
      versions -= each.allocated.version + each.freed.version;
    }
    if (whole && versions == 0) return;
  }
}

void meter::update_gauges() noexcept {
  read_ledgers();
  ++pauses_;
  const auto add_news = [](reading& sum, const account& from) {
    sum.allocated.bytes += from.latest.allocated.bytes - from.counted.allocated.bytes;
    sum.allocated.blocks += from.latest.allocated.blocks - from.counted.allocated.blocks;
    sum.freed.bytes += from.latest.freed.bytes - from.counted.freed.bytes;
    sum.freed.blocks += from.latest.freed.blocks - from.counted.freed.blocks;
  };
  const std::span accounts = std::span{accounts_}.first(slots_read_);
  reading all;
  for (const account& each : accounts) add_news(all, each);

  for (gauge* const each : gauges_) {
    reading news = each->thread ? reading{} : all;
    if (each->thread && each->thread->slot() < slots_read_) {
      add_news(news, accounts[each->thread->slot()]);
    }
    add(each->bytes, news.allocated.bytes, news.freed.bytes);
    add(each->allocations, news.allocated.blocks, news.freed.blocks);
  }

  for (account& each : accounts) {
    if (each.latest.allocated.blocks != each.counted.allocated.blocks) {
      each.idle_from = pauses_ + idle_pauses;
    }
    each.counted = each.latest;
  }
}

void meter::set_ceilings_and_resume() noexcept {
  const auto narrow = [](amount& most, const gauge& by) {
    most = {std::min(most.bytes, room(by.bytes)), std::min(most.blocks, room(by.allocations))};
  };
  const auto is_busy = [this](const account& each) { return pauses_ < each.idle_from; };
  const std::span accounts = std::span{accounts_}.first(slots_read_);

  // Small enough that differences from a ceiling keep their sign.
  constexpr std::uint64_t widest = std::numeric_limits<std::int64_t>::max() / 2;
  amount share{widest, widest};
  for (const gauge* const each : gauges_) {
    if (!each->thread) narrow(share, *each);
  }
  if (const auto busy = static_cast<std::uint64_t>(std::ranges::count_if(accounts, is_busy));
      busy > 1) {
    share = {share.bytes / busy, share.blocks / busy};
  }
  for (account& each : accounts) each.share = is_busy(each) ? share : amount{};
  for (const gauge* const each : gauges_) {
    if (each->thread && each->thread->slot() < slots_read_) {
      narrow(accounts[each->thread->slot()].share, *each);
    }
  }

  for (std::size_t slot = 0; slot < slots_read_; ++slot) {
    const auto& [in, out] = accounts[slot].counted;
    const amount ceiling{in.bytes - out.bytes + accounts[slot].share.bytes,
                         in.blocks - out.blocks + accounts[slot].share.blocks};
    const amount before = ledgers_[slot].ceiling.load();
    if (ceiling.bytes != before.bytes || ceiling.blocks != before.blocks) {
      ledgers_[slot].ceiling.store(ceiling);
    }
  }
  paused_.store(false, std::memory_order_release);
}

}  // namespace millpond
