#include "pool/footprint.hpp"

#include <algorithm>
#include <bit>
#include <utility>

namespace millpond {
namespace {

// The slack over the peak of live bytes: a share in 1/1024, and bytes.
constexpr std::size_t base_slack = 38;
constexpr std::size_t reserve_slack = 6;
constexpr std::size_t most_earned_slack = 66;
constexpr std::size_t base_slack_bytes = 8 * mib;
constexpr std::size_t reserve_slack_bytes = 12 * mib;

// Setting a peak takes up to a few thousand moves. A program that moves far more is in a loop that
// doesn't settle, and earns slack until it does.
constexpr std::size_t unrewarded_moves = 4096;
constexpr std::size_t moves_per_slack = 16;
// After this many large blocks, every move is a sign of that.
constexpr std::size_t takes_of_a_long_run = 50'000;
constexpr std::size_t moves_of_rivalry = 32;

constexpr std::size_t most_contended_bytes_per_lane = 96 * mib;
constexpr std::size_t most_unfenced_blocks = 64;

}  // namespace

footprint::footprint(const footprint_bounds& bounds, bool host_ordered)
    : bounds_{bounds}, available_{bounds.total_bytes} {
  allowance_.reuses_cache = !host_ordered;
  set_limit(bounds.limit);
}

void footprint::set_limit(std::optional<std::size_t> limit) noexcept {
  bounds_.limit = limit;
  capacity_ = std::min(limit.value_or(unlimited), surplus(bounds_.total_bytes, bounds_.headroom));
  share_out();
}

void footprint::reset_peak_held() noexcept {
  for (counter& each : taken_.bytes) each.peak = each.value;
  for (counter& each : taken_.pages) each.peak = each.value;
}

std::size_t footprint::slack(std::size_t live, bool with_reserve) const noexcept {
  const std::size_t peak = std::max(peak_live_, live);
  const std::size_t earned =
      std::min(surplus(recent_moves_, unrewarded_moves) / moves_per_slack, most_earned_slack);
  const std::size_t share = base_slack + earned + (with_reserve ? reserve_slack : 0);
  const std::size_t bytes =
      base_slack_bytes + contended_bytes_ + (with_reserve ? reserve_slack_bytes : 0);
  return surplus(peak + peak / 1024 * share + bytes, held() + promised_);
}

std::size_t footprint::room(std::size_t wanted, std::size_t available, shortage& why) noexcept {
  available_ = available;
  share_out();
  const std::size_t under_limit = surplus(bounds_.limit.value_or(unlimited), held() + promised_);
  const std::size_t in_source = surplus(available, bounds_.headroom + promised_);
  if (wanted > std::min(under_limit, in_source)) {
    why.reason = under_limit <= in_source ? out_of_memory_reason::limit : bounds_.exhausted;
  }
  return std::min(under_limit, in_source);
}

out_of_memory_reason footprint::reason_beyond_capacity() const noexcept {
  return bounds_.limit == capacity_ ? out_of_memory_reason::limit : bounds_.exhausted;
}

shortage footprint::refused(std::string message) const {
  return {bounds_.exhausted, std::move(message)};
}

void footprint::add_page(zone where, std::size_t bytes) noexcept {
  held_[index(where)] += bytes;
  held_lately_ = held();
  largest_page_[index(where)] = std::max(largest_page_[index(where)], bytes);
  available_ = surplus(available_, bytes);
  for (const std::size_t column : {std::size_t{0}, 1 + index(where)}) {
    taken_.bytes[column] += static_cast<std::int64_t>(bytes);
    taken_.pages[column] += 1;
  }
  share_out();
}

void footprint::remove_page(zone where, std::size_t bytes) noexcept {
  held_[index(where)] -= bytes;
  held_lately_ = held();
  largest_page_[index(where)] = std::min(largest_page_[index(where)], held(where));
  available_ += std::min(bytes, unlimited - available_);
  for (const std::size_t column : {std::size_t{0}, 1 + index(where)}) {
    taken_.bytes[column] -= static_cast<std::int64_t>(bytes);
    taken_.pages[column] -= 1;
  }
  share_out();
}

void footprint::note_live(std::size_t live) noexcept {
  if (live <= peak_live_) return;
  if (std::bit_floor(std::exchange(peak_live_, live)) != std::bit_floor(live)) share_out();
}

void footprint::note_moves(std::size_t pages) noexcept {
  pages_moved_ += pages;
  recent_moves_ += pages * (large_takes_ > takes_of_a_long_run ? 16 : 1);
  share_out();
}

void footprint::note_contention(std::size_t bytes) noexcept {
  contention_ = std::min(contention_ + 8, 16 * some_contention);
  const std::size_t most = std::min(sharers_ * most_contended_bytes_per_lane, peak_live_);
  if (!is_contended() || contended_bytes_ >= most) return;
  contended_bytes_ = std::min(contended_bytes_ + bytes, most);
  share_out();
}

void footprint::set_rivalry(bool rivalry) noexcept {
  if (std::exchange(rivalry_, rivalry) != rivalry) share_out();
}

void footprint::set_sharers(std::size_t lanes) noexcept {
  sharers_ = lanes;
  share_out();
}

void footprint::start_over(std::size_t live) noexcept {
  peak_live_ = live;
  recent_moves_ = 0;
  large_takes_ = 0;
  contention_ = 0;
  contended_bytes_ = 0;
  share_out();
}

// All lanes share one allowance, so that many streams strand hardly more than one. It shrinks to
// nothing as the pool fills up, and is smaller under a limit, which a user means to come close to.
void footprint::share_out() noexcept {
  const std::size_t room =
      std::min(surplus(capacity_, held()), surplus(available_, bounds_.headroom));
  const std::size_t ceiling =
      bounds_.lends_credit ? std::min(capacity_ / (bounds_.limit ? 128 : 32), room / 4) : 0;
  const std::size_t lanes = std::max<std::size_t>(sharers_, 1);
  // A fence costs ten times as much while other threads record theirs.
  const std::size_t most_blocks = most_unfenced_blocks * (is_contended() ? 4 : 1);
  const std::size_t bonus = contended_bytes_ / 4;

  const std::size_t pinned =
      std::min(ceiling, std::max(held() / 8, 128 * mib) + 16 * bonus) / lanes;
  allowance_.pinned_bytes = pinned;
  allowance_.small_bytes = 6 * mib + contended_bytes_ / lanes;
  allowance_.large_bytes = rivalry_ && recent_moves_ >= moves_of_rivalry && !is_contended()
                               ? 0
                               : std::bit_floor(std::max(peak_live_ / 32, 8 * mib));
  allowance_.unfenced_bytes =
      std::min(ceiling / 2, std::max(held() / 32, 16 * mib) + bonus) / lanes;
  allowance_.excess_bytes = std::min(ceiling / 2, 6 * mib + bonus) / lanes;
  // Excess can't be taken back, so there is less of it where bytes may run out.
  allowance_.excess_shift = bounds_.limit || room < held() ? 7 : 6;
  for (std::size_t where = 0; where < largest_page_.size(); ++where) {
    allowance_.toll[where] = std::max(largest_page_[where], pinned / most_blocks);
  }
}

}  // namespace millpond
