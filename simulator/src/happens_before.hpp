#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <map>
#include <optional>
#include <vector>

#include <millpond_simulator/control.hpp>

namespace millpond::simulator {

/// A chain of accesses, each ordered after the one before. Clocks count lanes, not streams: a new
/// stream continues the lane of a dead one where it can, so clocks stay short as streams come and
/// go.
using lane_id = std::uint32_t;
inline constexpr lane_id no_lane = std::numeric_limits<lane_id>::max();

struct stamp {
  lane_id lane = 0;
  /// From 1; 0 is before everything.
  std::uint64_t tick = 0;
};

/// For each lane, the last access that comes before some point.
class vector_clock {
 public:
  [[nodiscard]] bool covers(stamp access) const;
  void raise(stamp access);

 private:
  friend class happens_before;
  std::vector<stamp> stamps_;  // Sorted by lane.
};

/// The order of all accesses. What the host knows to be complete comes before all later work.
class happens_before {
 public:
  /// Stamps an access at `clock` on `lane`. With `no_lane` it first chooses one, which is the
  /// caller's until `retire`.
  stamp tick(vector_clock& clock, lane_id& lane);
  void retire(lane_id lane);

  void merge(vector_clock& into, const vector_clock& from) const;
  void learn(const vector_clock& complete);

  [[nodiscard]] bool known(stamp access) const;
  [[nodiscard]] bool known(const vector_clock& clock) const;
  [[nodiscard]] bool ordered(stamp access, const vector_clock& clock) const {
    return known(access) || clock.covers(access);
  }

 private:
  struct lane_state {
    std::uint64_t last = 0;
    std::uint64_t known = 0;
    bool owned = false;
  };

  lane_id choose_lane(const vector_clock& clock);

  std::vector<lane_state> lanes_;
  std::vector<lane_id> idle_;  // Unowned, and known to the end.
};

struct access_record {
  stamp when;
  std::uint64_t stream_id = 0;
};

/// The last write, and the reads since, of each byte of one page.
class access_history {
 public:
  /// Notes an access to `[begin, end)` at `clock`, and returns an earlier one that it races with.
  std::optional<access_record> add(std::size_t begin, std::size_t end, access_kind kind,
                                   const access_record& access, const vector_clock& clock,
                                   const happens_before& order);

 private:
  struct span {
    access_record write;
    std::vector<access_record> reads;
  };
  using span_map = std::map<std::size_t, span>;

  span_map::iterator split(std::size_t offset);

  span_map spans_{{0, span{}}};  // Each reaches from its key to the next.
};

}  // namespace millpond::simulator
