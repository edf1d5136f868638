#include "trace/steps.hpp"

#include <algorithm>
#include <functional>
#include <span>
#include <tuple>
#include <utility>

namespace millpond::trace {
namespace {

constexpr unsigned marker_table_bits = 12;
constexpr std::size_t max_step_samples = 64;
constexpr std::uint64_t least_steps = 4;

using sample_span = std::span<const step_sample>;

std::uint64_t mixed(std::uint64_t hash, std::uint64_t value) {
  hash = (hash ^ value) * 0x9e3779b97f4a7c15;
  return hash ^ (hash >> 29U);
}

double rise_per_step(std::uint64_t from, std::uint64_t to, double steps) {
  return (static_cast<double>(to) - static_cast<double>(from)) / steps;
}

// Whether the values climb to the end by more than they scatter.
bool keeps_rising(const std::vector<std::uint64_t>& values) {
  if (values.size() < 3) return false;
  if (values.size() < 6) {
    return std::ranges::adjacent_find(values, std::greater_equal{}) == values.end();
  }
  const std::span all{values};
  const std::size_t third = values.size() / 3;
  const auto [early_low, early_high] = std::ranges::minmax(all.first(third));
  const auto [middle_low, middle_high] =
      std::ranges::minmax(all.subspan(third, values.size() - 2 * third));
  const auto [late_low, late_high] = std::ranges::minmax(all.last(third));
  return early_low < middle_low && middle_low < late_low && middle_high < late_high &&
         early_high < late_low && late_low < late_high;
}

std::vector<std::uint64_t> values_of(sample_span samples, std::uint64_t amount::*figure) {
  std::vector<std::uint64_t> values;
  for (const step_sample& sample : samples) values.push_back(sample.live.*figure);
  return values;
}

// The last samples, as far back as they are within `tolerance` bytes of the very last.
sample_span level_end(sample_span samples, std::uint64_t tolerance) {
  const std::uint64_t last = samples.back().live.bytes;
  std::size_t first = samples.size() - 1;
  for (; first > 0; --first) {
    const auto [low, high] = std::minmax(samples[first - 1].live.bytes, last);
    if (high - low > tolerance) break;
  }
  return samples.subspan(first);
}

// The samples over which the bytes rise to the end; empty if they don't.
sample_span rising_end(sample_span all) {
  if (level_end(all, 0).size() >= std::max<std::size_t>(4, all.size() / 6)) return {};
  // The first step makes what the others keep, such as an optimiser's state.
  if (keeps_rising(values_of(all.subspan(1), &amount::bytes))) return all.subspan(1);

  // A rise that began late counts once it has passed all that came before.
  for (std::size_t count = all.size() / 2; count >= 6; count /= 2) {
    const std::vector<std::uint64_t> late = values_of(all.last(count), &amount::bytes);
    const auto earlier = values_of(all.first(all.size() - count), &amount::bytes);
    if (keeps_rising(late) && late[count / 2] > std::ranges::max(earlier)) return all.last(count);
  }
  return {};
}

void describe_rise(step_figures& steps, sample_span rising) {
  const step_sample& last = rising.back();
  steps.since = rising.front();
  const auto count = static_cast<double>(last.step - steps.since.step);
  steps.bytes_per_step = rise_per_step(steps.since.live.bytes, last.live.bytes, count);
  steps.blocks_per_step = rise_per_step(steps.since.live.blocks, last.live.blocks, count);
  const bool piles_up =
      steps.blocks_per_step > 0 && keeps_rising(values_of(rising, &amount::blocks));
  steps.trend = piles_up ? trend::more_blocks : trend::larger_blocks;
}

void describe_calm(step_figures& steps) {
  const sample_span all{steps.samples};
  const sample_span level = level_end(all, all.back().live.bytes / 1000);
  const bool warmed_up = level.size() >= std::max<std::size_t>(2, all.size() / 6) &&
                         all.front().live.bytes < all.back().live.bytes;
  steps.trend = level.size() == all.size() ? trend::level
                : warmed_up                ? trend::warm_up
                                           : trend::uneven;
  steps.since = steps.trend == trend::warm_up ? level.front() : all.front();
}

// The account's floor between each two ends; nothing unless each is above the last.
std::vector<amount> rising_floors(const ledger& books, std::uint32_t id,
                                  std::span<const std::uint64_t> ends) {
  std::vector<amount> floors;
  for (std::size_t at = 1; at < ends.size(); ++at) {
    const amount floor = books.floor(id, ends[at - 1], ends[at]);
    if (!floors.empty() && floor.bytes <= floors.back().bytes) return {};
    floors.push_back(floor);
  }
  return floors;
}

// The least that an account has over whole steps doesn't depend on where in a step one looks.
std::vector<growing_account> find_growing(sample_span samples, const ledger& books) {
  const std::size_t gaps = samples.size() - 1;
  const std::size_t windows = std::min<std::size_t>(gaps, 6);
  const auto edge = [&](std::size_t window) { return samples[window * gaps / windows]; };
  const auto steps = static_cast<double>(edge(windows - 1).step - edge(0).step);
  std::vector<std::uint64_t> ends;
  for (std::size_t window = 0; window <= windows; ++window) ends.push_back(edge(window).event);

  // The ledger rounds the ends. That can hide a rise, if its blocks come just at an end or are
  // freed just after the last. So earlier ends are tried too, where that leaves enough to compare.
  std::vector<std::uint64_t> earlier = ends;
  const std::uint64_t half_step = (ends[1] - ends[0]) / (edge(1).step - edge(0).step) / 2;
  for (std::uint64_t& end : earlier) end -= std::min(end, half_step);
  earlier.back() = std::min(earlier.back(), books.round_down(ends.back()));

  std::vector<growing_account> result;
  for (std::uint32_t id = 0; id < books.accounts().size(); ++id) {
    std::vector<amount> floors = rising_floors(books, id, ends);
    if (floors.empty() && windows > 2) floors = rising_floors(books, id, earlier);
    if (floors.empty()) continue;
    result.push_back({id, rise_per_step(floors.front().bytes, floors.back().bytes, steps),
                      rise_per_step(floors.front().blocks, floors.back().blocks, steps)});
  }
  std::ranges::stable_sort(result, std::greater{}, &growing_account::bytes_per_step);
  return result;
}

}  // namespace

void step_finder::add(std::string_view scope, std::uint64_t stream, std::uint32_t site,
                      std::uint64_t bytes, std::uint64_t event, const amount& before) {
  ++allocations_;
  now_ = {0, event, before};
  const std::size_t scope_hash = std::hash<std::string_view>{}(scope);
  if (std::exchange(scope_of_stream_[stream], scope_hash) != scope_hash && !scope.empty()) {
    enter(scope);
  }

  // A size seldom comes just once in a step, but a run of sizes often does.
  const std::uint64_t request = mixed(mixed(1, bytes), site);
  std::uint64_t run = request;
  for (const std::uint64_t earlier : recent_requests_) run = mixed(run + 1, earlier);
  recent_requests_ = {request, recent_requests_[0], recent_requests_[1]};
  hit(requests_, request, {});
  hit(requests_, run, {});
}

// A number in a name may be the step's or a layer's, so the name is followed as it is, without its
// first number, and without any.
void step_finder::enter(std::string_view scope) {
  std::array<std::uint64_t, 3> keys{1, 1, 1};
  unsigned numbers = 0;
  bool in_number = false;
  for (const char c : scope) {
    const bool is_digit = c >= '0' && c <= '9';
    if (is_digit && !in_number) ++numbers;
    in_number = is_digit;
    const auto byte = static_cast<unsigned char>(c);
    keys[0] = mixed(keys[0], byte);
    if (!is_digit || numbers > 1) keys[1] = mixed(keys[1], byte);
    if (!is_digit) keys[2] = mixed(keys[2], byte);
  }
  for (unsigned at = 0; at <= std::min(numbers, 2U); ++at) hit(scopes_, keys[at], scope);
}

bool step_finder::is_stale(const marker& old) const noexcept {
  const std::uint64_t absence = allocations_ - old.last;
  return old.latest.step == 0 || (absence > allocations_ / 3 && absence > 4 * old.longest_gap);
}

void step_finder::hit(marker_table& table, std::uint64_t key, std::string_view scope) {
  table.resize(std::size_t{1} << marker_table_bits);
  const std::size_t home = key >> (64 - marker_table_bits);
  marker* place = &table[home];
  marker& other = table[home ^ 1U];
  if (place->key != key && (other.key == key || !is_stale(*place))) place = &other;

  marker& found = *place;
  if (found.key != key || found.latest.step == 0) {
    if (!is_stale(found)) return;
    found = {};
    found.key = key;
    found.first = allocations_;
    constexpr std::size_t longest_name = 1000;
    found.scope = scope.substr(0, longest_name);
  } else {
    const std::uint64_t gap = allocations_ - found.last;
    const auto [shorter, longer] = std::minmax(gap, found.last_gap);
    if ((longer - shorter) * 50 <= longer) ++found.even_gaps;
    found.last_gap = gap;
    found.longest_gap = std::max(found.longest_gap, gap);
  }
  found.last = allocations_;
  found.latest = {found.latest.step + 1, now_.event, now_.live};

  if (((found.latest.step - 1) & (found.stride - 1)) != 0) return;
  if (found.samples.size() == max_step_samples) {
    found.stride *= 2;
    std::erase_if(found.samples,
                  [&](const step_sample& each) { return (each.step - 1) % found.stride != 0; });
  }
  found.samples.push_back(found.latest);
}

const step_finder::marker* step_finder::best(const marker_table& table, bool of_scopes) const {
  std::vector<const marker*> regular;
  for (const marker& each : table) {
    const std::uint64_t count = each.latest.step;
    if (count < least_steps || (each.last - each.first) * 2 < allocations_) continue;
    const bool is_even = each.even_gaps * 2 >= count - 1;
    const bool never_pauses = static_cast<double>(each.longest_gap) <= 3 * each.period();
    // A pause for evaluation is long beside a step, but short beside the trace.
    const std::uint64_t longest_pause = allocations_ / (of_scopes ? 8 : 64);
    const bool pauses_seldom = is_even && count >= 32 && each.longest_gap < longest_pause;
    // A scope is the user's word for it; requests must prove that they repeat.
    if (pauses_seldom || (never_pauses && (of_scopes || is_even))) regular.push_back(&each);
  }

  // Markers of one period back each other. A step has many scopes, so the period of most wins;
  // among requests the layers of a step repeat too, so the longest that is well backed does.
  std::ranges::stable_sort(regular, std::greater{}, &marker::period);
  std::span<const marker* const> chosen;
  for (auto first = regular.begin(), last = first; first != regular.end(); ++first) {
    while (last != regular.end() && (*last)->period() * 1.05 >= (*first)->period()) ++last;
    const std::span<const marker* const> group{first, last};
    if (of_scopes) {
      if (group.size() > chosen.size()) chosen = group;
    } else if (group.size() >= 3 || (*first)->latest.step >= 2 * least_steps) {
      chosen = group;
      break;
    }
  }
  if (chosen.empty()) return nullptr;
  // The one that saw most steps, and saw them where least is live: between two steps.
  return *std::ranges::min_element(chosen, {}, [](const marker* each) {
    return std::tuple{~each->latest.step, each->latest.live.bytes, each->first};
  });
}

std::optional<step_figures> step_finder::result(const ledger& books) const {
  const marker* chosen = best(scopes_, true);
  if (chosen == nullptr) chosen = best(requests_, false);
  if (chosen == nullptr) return std::nullopt;

  step_figures steps;
  steps.scope = chosen->scope;
  steps.samples = chosen->samples;
  if (steps.samples.back().step != chosen->latest.step) steps.samples.push_back(chosen->latest);
  if (const sample_span rising = rising_end(steps.samples); !rising.empty()) {
    describe_rise(steps, rising);
    steps.growing = find_growing(rising, books);
  } else {
    describe_calm(steps);
  }
  return steps;
}

}  // namespace millpond::trace
