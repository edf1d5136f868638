#include "happens_before.hpp"

#include <algorithm>
#include <iterator>
#include <utility>

namespace millpond::simulator {
namespace {

bool lane_before(stamp a, stamp b) { return a.lane < b.lane; }

}  // namespace

bool vector_clock::covers(stamp access) const {
  const auto found = std::lower_bound(stamps_.begin(), stamps_.end(), access, lane_before);
  return found != stamps_.end() && found->lane == access.lane && found->tick >= access.tick;
}

void vector_clock::raise(stamp access) {
  const auto found = std::lower_bound(stamps_.begin(), stamps_.end(), access, lane_before);
  if (found != stamps_.end() && found->lane == access.lane) {
    found->tick = std::max(found->tick, access.tick);
  } else {
    stamps_.insert(found, access);
  }
}

stamp happens_before::tick(vector_clock& clock, lane_id& lane) {
  if (lane == no_lane) {
    lane = choose_lane(clock);
    lanes_[lane].owned = true;
  }
  const stamp access{lane, ++lanes_[lane].last};
  clock.raise(access);
  return access;
}

lane_id happens_before::choose_lane(const vector_clock& clock) {
  for (const stamp seen : clock.stamps_) {
    const lane_state& lane = lanes_[seen.lane];
    if (!lane.owned && seen.tick == lane.last && !known(seen)) return seen.lane;
  }
  if (idle_.empty()) {
    lanes_.emplace_back();
    return static_cast<lane_id>(lanes_.size() - 1);
  }
  const lane_id lane = idle_.back();
  idle_.pop_back();
  return lane;
}

void happens_before::retire(lane_id lane) {
  if (lane == no_lane) return;
  lanes_[lane].owned = false;
  if (lanes_[lane].known == lanes_[lane].last) idle_.push_back(lane);
}

void happens_before::merge(vector_clock& into, const vector_clock& from) const {
  if (from.stamps_.size() <= 2) {
    for (const stamp access : from.stamps_) {
      if (!known(access)) into.raise(access);
    }
    return;
  }
  std::vector<stamp> merged;
  merged.reserve(into.stamps_.size() + from.stamps_.size());
  std::merge(into.stamps_.begin(), into.stamps_.end(), from.stamps_.begin(), from.stamps_.end(),
             std::back_inserter(merged), lane_before);
  into.stamps_.clear();
  for (const stamp access : merged) {
    if (known(access)) continue;
    if (!into.stamps_.empty() && into.stamps_.back().lane == access.lane) {
      into.stamps_.back().tick = std::max(into.stamps_.back().tick, access.tick);
    } else {
      into.stamps_.push_back(access);
    }
  }
}

void happens_before::learn(const vector_clock& complete) {
  for (const stamp access : complete.stamps_) {
    lane_state& lane = lanes_[access.lane];
    if (access.tick <= lane.known) continue;
    lane.known = access.tick;
    if (!lane.owned && lane.known == lane.last) idle_.push_back(access.lane);
  }
}

bool happens_before::known(stamp access) const {
  return access.tick == 0 || access.tick <= lanes_[access.lane].known;
}

bool happens_before::known(const vector_clock& clock) const {
  return std::all_of(clock.stamps_.begin(), clock.stamps_.end(),
                     [this](stamp access) { return known(access); });
}

access_history::span_map::iterator access_history::split(std::size_t offset) {
  const auto next = spans_.upper_bound(offset);
  const auto holder = std::prev(next);
  return holder->first == offset ? holder : spans_.emplace_hint(next, offset, holder->second);
}

std::optional<access_record> access_history::add(std::size_t begin, std::size_t end,
                                                 access_kind kind, const access_record& access,
                                                 const vector_clock& clock,
                                                 const happens_before& order) {
  const auto before = [&](const access_record& other) { return order.ordered(other.when, clock); };
  const auto first = split(begin);
  const auto last = split(end);
  std::optional<access_record> rival;
  for (auto at = first; at != last; ++at) {
    span& bytes = at->second;
    if (!before(bytes.write)) rival = bytes.write;
    std::erase_if(bytes.reads, before);
    if (kind == access_kind::read) {
      bytes.reads.push_back(access);
    } else if (!bytes.reads.empty()) {
      rival = bytes.reads.front();
    }
  }
  if (kind == access_kind::write) {
    spans_.erase(std::next(first), last);
    first->second.write = access;
    first->second.reads.clear();
  }
  return rival;
}

}  // namespace millpond::simulator
