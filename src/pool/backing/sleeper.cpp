#include "pool/backing/sleeper.hpp"

#include <algorithm>
#include <exception>
#include <set>

#include "driver/scopes.hpp"
#include "support/assertion.hpp"

namespace millpond {
namespace {

bool sleeps(const page& each) noexcept { return each.state == page_state::asleep; }

}  // namespace

std::size_t sleeper::unmapped_bytes() const noexcept {
  std::size_t bytes = 0;
  for (const page& each : the_.pages.all() | std::views::filter(sleeps)) {
    bytes += each.memory ? 0 : each.bytes;
  }
  return bytes;
}

std::vector<extent> sleeper::in_use() const {
  std::vector<extent> found;
  for (const extent& each : the_.ranges.list_backed()) {
    const range& used = the_.ranges[each.first];
    if (used.owner == owner_id::clean || used.is_on_host()) continue;
    // Two areas may lie side by side, and a copy can't span them.
    if (!found.empty() && found.back().end() == each.address && used.before != range_id::none) {
      found.back().bytes += each.bytes;
    } else {
      found.push_back(each);
    }
  }
  return found;
}

void sleeper::begin(central_lock& lock) {
  the_.views.drop_idle(lock);
  is_asleep_ = true;
  for (page& each : the_.pages.all()) {
    if (each.state == page_state::on_device) each.state = page_state::asleep;
  }
}

void sleeper::end() noexcept {
  is_asleep_ = false;
  for (page& each : the_.pages.all() | std::views::filter(sleeps)) {
    MILLPOND_ASSERT(each.mapping.is_mapped());
    each.state = page_state::on_device;
  }
}

// The accounts follow the pages that have memory, however far the change gets.
template <class Change>
void sleeper::change_memory(central_lock& lock, Change change) {
  std::vector<page*> asleep;
  std::vector<bool> had_memory;
  for (page& each : the_.pages.all() | std::views::filter(sleeps)) {
    asleep.push_back(&each);
    had_memory.push_back(each.memory.has_value());
  }
  if (asleep.empty()) return;
  const std::exception_ptr failure = lock.catching([&] {
    const driver::call_scope scope{the_.context};
    change(asleep);
  });
  for (std::size_t index = 0; index < asleep.size(); ++index) {
    const page& each = *asleep[index];
    if (each.memory && !had_memory[index]) the_.books.add_page(each.area, each.bytes);
    if (!each.memory && had_memory[index]) the_.books.remove_page(each.area, each.bytes);
  }
  if (failure) std::rethrow_exception(failure);
}

void sleeper::unmap(central_lock& lock) {
  is_at_rest_ = true;
  change_memory(lock, [this](std::span<page* const> asleep) {
    the_.views.unmap(sleeps);
    for (page* each : asleep) {
      each->mapping.unmap();
      each->memory.reset();
    }
  });
}

// Pages are mapped while the copies to earlier ones run.
std::unique_ptr<copy_queue> sleeper::map(central_lock& lock) {
  is_at_rest_ = false;
  std::unique_ptr<copy_queue> under_way;
  change_memory(lock, [&, wanted = in_use()](std::span<page* const> asleep) {
    std::set<page*> left{asleep.begin(), asleep.end()};
    const auto bring_back = [&](page& each) {
      if (left.erase(&each) == 0) return;
      each.mapping.map(each.memory ? *each.memory : each.memory.emplace(the_.kind, each.bytes));
      each.mapping.grant_access(the_.readers);
    };
    std::unique_ptr<copy_queue> copies = copy_.restore(wanted, [&](const extent& part) {
      std::ranges::for_each(the_.pages.under(part), bring_back);
    });
    for (page* each : asleep) bring_back(*each);
    the_.views.map_again(sleeps);
    under_way = std::move(copies);
  });
  return under_way;
}

void sleeper::save(central_lock& lock) {
  lock.without([this, wanted = in_use()] { copy_.save(wanted); });
}

void sleeper::shrink_copy(bool wholly, central_lock& lock) {
  lock.without(
      [this, wanted = wholly ? std::vector<extent>{} : in_use()] { copy_.keep_only(wanted); });
}

}  // namespace millpond
