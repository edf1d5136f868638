#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include <millpond/detail/page_counters.hpp>
#include <millpond/errors.hpp>

#include "heap/range.hpp"
#include "support/bytes.hpp"
#include "support/relaxed.hpp"

namespace millpond {

/// What each lane may do without asking. The warm path reads it with no lock.
struct alignas(64) allowance {
  /// A lane records a fence once its unfenced blocks exceed either of these.
  relaxed<std::size_t> unfenced_bytes;
  relaxed<std::size_t> pinned_bytes;
  /// What one unfenced block counts as pinning, by the zone of its pages.
  std::array<relaxed<std::size_t>, 2> toll;
  /// A lane gives its large blocks back to the heap once they exceed this.
  relaxed<std::size_t> large_bytes;
  /// Small blocks that it may keep while the pool grows, besides a share of its live ones.
  relaxed<std::size_t> small_bytes;
  /// Bytes that a lane may hand out beyond those requested, to make a cached block do: these,
  /// and its live bytes shifted down by that.
  relaxed<std::size_t> excess_bytes;
  relaxed<unsigned> excess_shift;
  /// False where the CPU uses the blocks. A cache then only collects them for one fence.
  bool reuses_cache = true;
};

/// Why a pool could not grow.
struct shortage {
  out_of_memory_reason reason = out_of_memory_reason::limit;
  std::string message;
};

struct footprint_bounds {
  std::optional<std::size_t> limit;
  std::size_t headroom = 0;
  /// All the memory that there is, where that is known.
  std::size_t total_bytes = unlimited;
  /// What it is called when there is no more of it.
  out_of_memory_reason exhausted = out_of_memory_reason::device_full;
  /// False where every free must be fenced.
  bool lends_credit = true;
};

/// The policy on how much a pool holds: what it may take, what it takes without first reusing what
/// it has (the slack), and how much may be out of reach in caches. Under the pool's lock.
class footprint {
 public:
  footprint(const footprint_bounds& bounds, bool host_ordered);

  [[nodiscard]] const allowance& per_lane() const noexcept { return allowance_; }
  [[nodiscard]] const std::optional<std::size_t>& limit() const noexcept { return bounds_.limit; }
  [[nodiscard]] std::size_t capacity() const noexcept { return capacity_; }
  [[nodiscard]] std::size_t held() const noexcept { return held_[0] + held_[1]; }
  [[nodiscard]] std::size_t held(zone where) const noexcept { return held_[index(where)]; }
  /// The only figure that may be read without the lock.
  [[nodiscard]] std::size_t held_lately() const noexcept { return held_lately_; }
  [[nodiscard]] const detail::page_counters& taken() const noexcept { return taken_; }
  [[nodiscard]] std::size_t peak_held() const noexcept {
    return static_cast<std::size_t>(taken_.bytes[0].peak);
  }
  [[nodiscard]] std::size_t peak_live() const noexcept { return peak_live_; }
  [[nodiscard]] std::uint64_t pages_created() const noexcept {
    return static_cast<std::uint64_t>(taken_.pages[0].total);
  }
  [[nodiscard]] std::uint64_t pages_moved() const noexcept { return pages_moved_; }

  /// How far the pool may grow freely, if `live` bytes are about to be in use. The last part of
  /// that is kept for what would otherwise mix the zones.
  [[nodiscard]] std::size_t slack(std::size_t live, bool with_reserve) const noexcept;

  /// The most that it can take now, given what the source has left. Where that is less than
  /// `wanted`, `why` is set.
  [[nodiscard]] std::size_t room(std::size_t wanted, std::size_t available, shortage& why) noexcept;

  [[nodiscard]] bool is_calm() const noexcept { return recent_moves_ == 0 && !rivalry_; }

  /// Whether streams share large blocks close to a limit.
  [[nodiscard]] bool is_cramped() const noexcept {
    return rivalry_ && bounds_.limit && peak_live_ > capacity_ / 4 * 3;
  }

  /// The reason why a request above `capacity` fails.
  [[nodiscard]] out_of_memory_reason reason_beyond_capacity() const noexcept;
  [[nodiscard]] shortage refused(std::string message) const;

  /// Counts bytes that are on their way from the source against the limit.
  void promise(std::size_t bytes) noexcept { promised_ += bytes; }
  void settle_promise(std::size_t bytes) noexcept { promised_ -= bytes; }

  void add_page(zone where, std::size_t bytes) noexcept;
  void remove_page(zone where, std::size_t bytes) noexcept;
  void note_live(std::size_t live) noexcept;
  void note_large_take() noexcept {
    ++large_takes_;
    contention_ -= contention_ != 0 ? 1 : 0;
  }
  void note_moves(std::size_t pages) noexcept;
  /// A thread had to wait for the pool's lock to get `bytes`.
  void note_contention(std::size_t bytes) noexcept;
  /// Whether several streams are taking large blocks. If the pool also has to move pages, each such
  /// free is then fenced at once, so that the others can have it.
  void set_rivalry(bool rivalry) noexcept;
  [[nodiscard]] bool is_contended() const noexcept { return contention_ > some_contention; }
  /// The lanes that may leave frees unfenced.
  void set_sharers(std::size_t lanes) noexcept;

  void set_limit(std::optional<std::size_t> limit) noexcept;
  void reset_peak_held() noexcept;
  /// After a trim, the past no longer justifies any slack.
  void start_over(std::size_t live) noexcept;

 private:
  static constexpr std::size_t some_contention = 512;

  static std::size_t index(zone where) noexcept { return static_cast<std::size_t>(where); }
  void share_out() noexcept;

  allowance allowance_;
  relaxed<std::size_t> held_lately_;
  footprint_bounds bounds_;
  std::size_t capacity_ = 0;
  std::array<std::size_t, 2> held_{};
  std::array<std::size_t, 2> largest_page_{};
  std::size_t promised_ = 0;
  /// What the source had left when it was last asked, less what was taken since.
  std::size_t available_;
  std::size_t peak_live_ = 0;
  bool rivalry_ = false;
  std::size_t sharers_ = 0;
  std::size_t large_takes_ = 0;
  std::size_t recent_moves_ = 0;
  /// Rises with each wait for the lock and falls with each large block, so a rare wait is
  /// forgotten.
  std::size_t contention_ = 0;
  std::size_t contended_bytes_ = 0;
  detail::page_counters taken_;
  std::uint64_t pages_moved_ = 0;
};

}  // namespace millpond
