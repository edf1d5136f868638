#include "pool/page_mover.hpp"

#include <algorithm>

#include "driver/scopes.hpp"

namespace millpond {
namespace {

// Idle views cost addresses and page tables, and time at each search.
constexpr std::size_t most_idle_views = 64;

page_map::const_iterator page_at(const page_map& pages, std::uintptr_t address) {
  return std::prev(pages.upper_bound(address));
}

std::uintptr_t end_of(const page_map::value_type& page) noexcept {
  return page.first + page.second.memory.bytes();
}

/// A run, cut at its first and last page boundary.
struct supply {
  extent head;
  extent whole_pages;
  extent tail;
  std::size_t mean_page_bytes = 0;
};

std::vector<supply> cut_at_pages(const page_map& pages, std::span<const extent> runs) {
  std::vector<supply> supplies;
  for (const extent& run : runs) {
    auto first = page_at(pages, run.address);
    auto last = page_at(pages, run.end() - 1);
    const std::uintptr_t begin = first->first == run.address ? run.address : end_of(*first++);
    const std::uintptr_t end = end_of(*last) == run.end() ? end_of(*last++) : last->first;
    if (begin > end) continue;
    const auto count = static_cast<std::size_t>(begin < end ? std::distance(first, last) : 1);
    supplies.push_back({{run.first, run.address, begin - run.address},
                        {run.first, begin, end - begin},
                        {run.first, end, run.end() - end},
                        (end - begin) / count});
  }
  return supplies;
}

void append(std::vector<extent>& pieces, const extent& added) {
  if (!pieces.empty() && pieces.back().first == added.first &&
      pieces.back().end() == added.address) {
    pieces.back().bytes += added.bytes;
  } else {
    pieces.push_back(added);
  }
}

}  // namespace

std::optional<page_mover::layout> page_mover::find_view(const need& wanted,
                                                        std::span<const extent> runs) {
  for (view& each : views_) {
    if (each.addresses.bytes() < wanted.bytes) continue;
    if (auto found = find_in(each, wanted, runs)) return found;
  }
  return std::nullopt;
}

std::optional<page_mover::layout> page_mover::find_in(view& candidate, const need& wanted,
                                                      std::span<const extent> runs) const {
  // The window [found.address, window_end) of the view is free, and is made of found.pieces.
  layout found{.pieces = {}, .in = &candidate};
  std::uintptr_t window_end = 0;
  const std::uintptr_t view_end = candidate.addresses.address() + candidate.addresses.bytes();
  std::uintptr_t page_address = candidate.addresses.address();

  for (const alias& page : candidate.pages) {
    const std::uintptr_t home_end = page.home + page.mapping.bytes();
    auto run = std::ranges::upper_bound(runs, page.home, {}, &extent::end);
    for (; page.mapping.is_mapped() && run != runs.end() && run->address < home_end; ++run) {
      std::uintptr_t begin = page_address + surplus(run->address, page.home);
      std::uintptr_t end = page_address + (std::min(run->end(), home_end) - page.home);
      if (begin != window_end) {
        begin = round_up(begin, wanted.alignment);
        if (begin + wanted.bytes > view_end) return std::nullopt;
        if (begin >= end) continue;
        found.address = begin;
        found.pieces.clear();
      }
      window_end = end = std::min(end, found.address + wanted.bytes);
      append(found.pieces, {run->first, page.home + (begin - page_address), end - begin});
      if (end == found.address + wanted.bytes) return found;
    }
    page_address += page.mapping.bytes();
  }
  return std::nullopt;
}

page_mover::layout page_mover::plan(const need& wanted, std::span<const extent> runs) const {
  std::vector<supply> supplies = cut_at_pages(pages_, runs);
  std::ranges::stable_sort(supplies, std::greater{}, &supply::mean_page_bytes);
  layout result{.pieces = {}, .missing_bytes = wanted.bytes};
  const auto use = [&](extent piece) {
    piece.bytes = std::min(piece.bytes, result.missing_bytes);
    result.missing_bytes -= piece.bytes;
    if (piece.bytes != 0) append(result.pieces, piece);
  };

  // The end of one page can start the block, and the start of another can end it.
  extent head;
  for (const supply& each : supplies) {
    const std::uintptr_t aligned = round_up(each.head.address, wanted.alignment);
    const std::size_t bytes = surplus(each.head.end(), aligned);
    if (wanted.alignment <= granularity_ && bytes > head.bytes) {
      head = {each.head.first, aligned, bytes};
    }
  }
  use(head);
  for (const supply& each : supplies) use(each.whole_pages);
  extent tail;
  const std::uintptr_t head_page = head.bytes != 0 ? page_at(pages_, head.address)->first : 0;
  for (const supply& each : supplies) {
    if (each.tail.bytes > tail.bytes && each.tail.address != head_page) tail = each.tail;
  }
  use(tail);
  return result;
}

std::pair<std::uintptr_t, range_id> page_mover::build(const need& wanted, layout chosen) {
  if (chosen.in == nullptr) map_view(wanted, chosen);
  stitched_block made{chosen.in, {}};
  made.pieces.reserve(chosen.pieces.size());
  ranges_.prepare(chosen.pieces.size());
  // The key is known only after the ranges are taken, when nothing may throw any more.
  stitched_.reserve(stitched_.size() + 1);
  auto record = stitched_.extract(stitched_.emplace(range_id::none, std::move(made)).first);

  // From the top down, so that the first range of a run is still there for each of its pieces.
  std::ranges::sort(chosen.pieces, std::greater{}, &extent::address);
  for (const extent& piece : chosen.pieces) {
    record.mapped().pieces.push_back(ranges_.take(piece, zone::large));
  }
  const range_id block = record.key() = record.mapped().pieces.front();
  stitched_.insert(std::move(record));
  ranges_.set_stitched(block, true);
  ++chosen.in->blocks;
  chosen.in->last_used = ++clock_;
  return {chosen.address, block};
}

void page_mover::map_view(const need& wanted, layout& chosen) {
  std::vector<page_map::const_iterator> moved;
  std::size_t bytes = 0;
  for (const extent& piece : chosen.pieces) {
    for (auto page = page_at(pages_, piece.address);
         page != pages_.end() && page->first < piece.end(); ++page) {
      moved.push_back(page);
      bytes += page->second.memory.bytes();
    }
  }

  const driver::call_scope scope{context_};
  evict();
  view made{{bytes, std::max(wanted.alignment, granularity_)}, {}, 0, {}, 0};
  made.pages.reserve(moved.size());
  std::uintptr_t address = made.addresses.address();
  for (const auto page : moved) {
    made.pages.push_back({page->first, {address, page->second.memory}});
    address += page->second.memory.bytes();
  }
  driver::grant_access(made.addresses.address(), bytes, readers_);

  chosen.in = &views_.emplace_back(std::move(made));
  chosen.address =
      chosen.in->addresses.address() + (chosen.pieces.front().address - moved.front()->first);
  footprint_.note_moves(moved.size());
}

void page_mover::evict() {
  std::vector<std::list<view>::iterator> idle;
  for (auto each = views_.begin(); each != views_.end(); ++each) {
    if (each->blocks == 0 && each->past_uses.has_ended()) idle.push_back(each);
  }
  std::ranges::sort(idle, std::greater{}, [](auto each) { return each->last_used; });
  for (; idle.size() >= most_idle_views; idle.pop_back()) {
    for (alias& page : idle.back()->pages) page.mapping.unmap();
    views_.erase(idle.back());
  }
}

void page_mover::forget_page(std::uintptr_t home) {
  for (view& each : views_) {
    const auto found = std::ranges::find(each.pages, home, &alias::home);
    if (found != each.pages.end()) found->mapping.unmap();
  }
}

void page_mover::drop_empty_views() {
  views_.remove_if([](const view& each) {
    return std::ranges::none_of(each.pages, &driver::mapping::is_mapped, &alias::mapping);
  });
}

void page_mover::grant_access(device_id peer) const {
  for (const view& each : views_) {
    for (const alias& page : each.pages) page.mapping.grant_access({&peer, 1});
  }
}

}  // namespace millpond
