#include "pool/mapped_backing.hpp"

#include <algorithm>

#include "driver/device.hpp"
#include "driver/scopes.hpp"

namespace millpond {
namespace {

// The driver charges by the page, not by the byte, while a page that is partly used is lost to
// moving and trimming. So pages grow with the pool, and stay small where bytes are scarce.
constexpr std::size_t most_pages_per_pool = 256;
constexpr std::size_t most_small_pages = 512;
constexpr std::size_t least_pages_per_pool = 128;
constexpr std::size_t least_pages_per_limit = 4096;
constexpr std::size_t least_pages_per_room = 16;
constexpr std::size_t least_large_page = 6 * mib;
// While one stream has the pool to itself and nothing has had to move, there are few holes.
constexpr std::size_t least_calm_page = 24 * mib;

}  // namespace

mapped_backing::mapped_backing(heap& ranges, footprint& budget, device_id device)
    : ranges_{ranges},
      footprint_{budget},
      device_{device},
      context_{driver::primary_context(device)},
      kind_{device},
      readers_{device},
      mover_{ranges, budget, pages_, context_, readers_, kind_.granularity()} {}

mapped_backing::~mapped_backing() {
  try {
    const driver::call_scope scope{context_};
    mover_.drop_empty_views();
    regions_.clear();
  } catch (...) {
    report_current_exception();
  }
}

std::optional<extent> mapped_backing::grow(const need& wanted, std::size_t budget,
                                           const range_filter& usable, shortage& why,
                                           pool_lock& /*lock*/) {
  try {
    const range_id vacancy = find_vacancy(wanted.where(), wanted.padded_bytes());
    const extent before = ranges_.run_before(vacancy, usable);
    const std::uintptr_t address = round_up(before.address, wanted.alignment);
    const std::size_t missing = surplus(address + wanted.bytes, before.end());
    if (missing == 0) return extent{before.first, address, wanted.bytes};
    if (missing > budget || !fill(vacancy, missing, why)) return std::nullopt;
    // The new range has kept the vacancy's id, and may have merged with those before it.
    const extent now_before = ranges_.run_before(vacancy, usable);
    return extent{now_before.first, address, wanted.bytes};
  } catch (const driver::refusal& refusal) {
    why = footprint_.refused(refusal.what());
    return std::nullopt;
  }
}

bool mapped_backing::add(std::size_t bytes, shortage& why, pool_lock& /*lock*/) {
  try {
    return fill(find_vacancy(zone::large, bytes), bytes, why);
  } catch (const driver::refusal& refusal) {
    why = footprint_.refused(refusal.what());
    return false;
  }
}

range_id mapped_backing::find_vacancy(zone where, std::size_t bytes) {
  const std::size_t step = kind_.granularity();
  bytes = round_up(bytes, step);
  const range_id found = ranges_.best_fit(owner_id::vacant, where, bytes);
  if (found != range_id::none) return found;

  const std::size_t capacity = footprint_.capacity();
  const std::size_t ample = round_up(where == zone::large ? 2 * capacity : capacity / 4, step);
  const driver::call_scope scope{context_};
  try {
    regions_.emplace_back(std::max(bytes, ample), step);
  } catch (const driver::refusal&) {
    // The process may have a limit on its addresses.
    regions_.emplace_back(std::max(bytes, round_up(footprint_.held(where), step)), step);
  }
  const driver::reservation& region = regions_.back();
  if (region.address() + region.bytes() >= heap::address_limit) {
    regions_.pop_back();
    throw driver::refusal{"the driver gave an address above 2^50"};
  }
  return ranges_.add_region(region.address(), region.bytes(), where, owner_id::vacant);
}

bool mapped_backing::fill(range_id vacancy, std::size_t least, shortage& why) {
  const std::size_t step = kind_.granularity();
  least = round_up(least, step);
  const std::size_t room = footprint_.room(least, driver::free_bytes(device_), why);
  if (least > room) return false;

  const zone where = ranges_[vacancy].home;
  const std::size_t scale = footprint_.held(where) + least;
  const std::size_t large_floor = footprint_.is_calm() ? std::min(scale / 4, least_calm_page)
                                                       : std::min(scale / 8, least_large_page);
  const std::size_t floor = where == zone::large ? large_floor : 0;
  const std::size_t ceiling =
      std::min(footprint_.limit().value_or(unlimited) / least_pages_per_limit,
               (room - least) / least_pages_per_room);
  const auto page_size = [&](std::size_t pages_per_pool) {
    const std::size_t bytes = std::min(std::max(scale / pages_per_pool, floor), ceiling);
    return std::max(round_down(bytes, step), step);
  };
  const std::size_t bytes = std::min(
      std::max(least, page_size(where == zone::large ? most_pages_per_pool : most_small_pages)),
      ranges_[vacancy].bytes);
  map_pages(vacancy, bytes, page_size(least_pages_per_pool));
  return true;
}

// All or nothing: a request that fails must not leave the pool larger.
void mapped_backing::map_pages(range_id vacancy, std::size_t bytes, std::size_t largest_page) {
  const std::uintptr_t start = ranges_[vacancy].address;
  const zone where = ranges_[vacancy].home;
  ranges_.prepare(1);

  const driver::call_scope scope{context_};
  page_map made;
  std::size_t left = bytes;
  for (std::size_t count = (bytes + largest_page - 1) / largest_page; count > 0; --count) {
    driver::page memory{kind_, round_down(left / count, kind_.granularity())};
    const std::uintptr_t address = start + (bytes - left);
    driver::mapping mapping{address, memory};
    left -= memory.bytes();
    made.emplace(address, home_page{std::move(memory), std::move(mapping), where});
  }
  driver::grant_access(start, bytes, readers_);

  for (const auto& [address, page] : made) footprint_.add_page(where, page.memory.bytes());
  pages_.merge(made);
  ranges_.give(ranges_.take({vacancy, start, bytes}, where), owner_id::clean);
}

void mapped_backing::release(std::size_t keep, pool_lock& /*lock*/) {
  if (footprint_.held() <= keep) return;
  std::vector<extent> idle =
      ranges_.runs(0, [](const range& each) { return each.owner == owner_id::clean; });
  if (idle.empty()) return;

  // From the top down, which keeps a run's first range valid and the region compact.
  const driver::call_scope scope{context_};
  std::ranges::reverse(idle);
  for (const extent& run : idle) {
    auto above = pages_.lower_bound(run.end());
    while (footprint_.held() > keep && above != pages_.begin()) {
      const auto page = std::prev(above);
      if (page->first < run.address) break;
      if (page->first + page->second.memory.bytes() <= run.end()) {
        release_page(page, run.first);
      } else {
        above = page;
      }
    }
  }
  mover_.drop_empty_views();
}

void mapped_backing::release_page(page_map::iterator page, range_id first) {
  const extent place{first, page->first, page->second.memory.bytes()};
  const zone where = page->second.home;
  ranges_.prepare(1);
  mover_.forget_page(place.address);
  page->second.mapping.unmap();
  pages_.erase(page);
  ranges_.give(ranges_.take(place, where), owner_id::vacant);
  footprint_.remove_page(where, place.bytes);
}

void mapped_backing::enable_peer_access(device_id peer) {
  if (std::ranges::find(readers_, peer) != readers_.end()) return;
  const driver::call_scope scope{context_};
  for (const auto& [address, page] : pages_) page.mapping.grant_access({&peer, 1});
  mover_.grant_access(peer);
  readers_.push_back(peer);
}

}  // namespace millpond
