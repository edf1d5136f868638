#include "pool/model/ledger.hpp"

#include <algorithm>
#include <stdexcept>
#include <string>

namespace millpond::test::model {
namespace {

[[noreturn]] void fail(block culprit, const char* fault) {
  throw std::logic_error{"a block of " + std::to_string(culprit.bytes) + " bytes " + fault};
}

}  // namespace

void ledger::claim(block taken, graph_id capturing) {
  const std::scoped_lock lock{mutex_};
  std::size_t done = 0;
  for (const sim::physical_range& range : sim::resolve(taken.pointer, taken.bytes)) {
    std::vector<claim_record>& claims = by_page_[range.page];
    for (const claim_record& other : claims) {
      if (range.offset >= other.offset + other.bytes) continue;
      if (other.offset >= range.offset + range.bytes) continue;
      if (other.graph == no_graph) fail(taken, "overlaps a live block");
      if (other.graph != capturing) fail(taken, "overlaps memory that a graph uses");
    }
    claims.push_back({range.offset, range.bytes, as_address(taken.pointer) + done, no_graph});
    done += range.bytes;
  }
  if (done != taken.bytes) fail(taken, "is not all mapped");
}

void ledger::release(block freed, graph_id heir) {
  const std::scoped_lock lock{mutex_};
  std::size_t done = 0;
  for (const sim::physical_range& range : sim::resolve(freed.pointer, freed.bytes)) {
    std::vector<claim_record>& claims = by_page_[range.page];
    const auto own = std::find_if(claims.begin(), claims.end(), [&](const claim_record& each) {
      return each.graph == no_graph && each.address == as_address(freed.pointer) + done;
    });
    if (own == claims.end()) fail(freed, "was moved to other pages while it was live");
    if (heir != no_graph) {
      own->graph = heir;
    } else {
      claims.erase(own);
      if (claims.empty()) by_page_.erase(range.page);
    }
    done += range.bytes;
  }
  if (done != freed.bytes) fail(freed, "was unmapped while it was live");
}

void ledger::release(graph_id graph) {
  const std::scoped_lock lock{mutex_};
  for (auto at = by_page_.begin(); at != by_page_.end();) {
    std::erase_if(at->second, [&](const claim_record& each) { return each.graph == graph; });
    at = at->second.empty() ? by_page_.erase(at) : std::next(at);
  }
}

std::size_t ledger::pinned_bytes() const {
  const std::scoped_lock lock{mutex_};
  std::size_t total = 0;
  for (const auto& [page, claims] : by_page_) {
    const sim::physical_range rest =
        sim::resolve(as_pointer(claims.front().address), SIZE_MAX).at(0);
    total += rest.offset + rest.bytes;
  }
  return total;
}

}  // namespace millpond::test::model
