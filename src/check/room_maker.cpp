#include "check/room_maker.hpp"

#include <algorithm>
#include <utility>

#include "check/checker_list.hpp"
#include "driver/device.hpp"

namespace millpond::checking {
namespace {

// Other threads can keep filling the quarantine that this one empties.
constexpr std::size_t spare_rounds = 64;

using donor_list = std::vector<std::shared_ptr<checker>>;

// Those whose quarantines could make up for the lack, `own` first.
donor_list find_donors(device_id device, const checker* own, out_of_memory_reason reason) {
  const auto is_own = [own](const auto& each) { return each.get() == own; };
  donor_list found = all_checkers();
  std::erase_if(found, [&](const auto& each) {
    return reason == out_of_memory_reason::limit ? !is_own(each) : each->device() != device;
  });
  std::ranges::stable_partition(found, is_own);
  return found;
}

// A wait might never end, so it comes last.
void release_some(const donor_list& donors, const checker* own, std::optional<stream_ref> stream) {
  for (const bool may_wait : {false, true}) {
    for (const auto& each : donors) {
      const std::uint64_t releases = each->count().releases;
      each->make_room(each.get() == own ? stream : std::nullopt, may_wait);
      if (each->count().releases != releases) return;
    }
  }
}

}  // namespace

bool room_maker::give_way(const out_of_memory& error) {
  const bool is_first = !releases_;
  if (!is_first && rounds_left_-- == 0) return false;
  const call_in_progress call;
  const donor_list donors = find_donors(device_, own_, error.reason());
  if (donors.empty()) return false;

  const std::size_t capacity =
      std::min(error.figures().limit.value_or(unlimited), driver::total_bytes(device_));
  const std::size_t live = own_ != nullptr ? own_->count().live_bytes : error.figures().live_bytes;
  if (bytes_ <= surplus(capacity, live)) release_some(donors, own_, stream_);

  std::uint64_t releases = 0;
  std::size_t blocks = 0;
  for (const auto& each : donors) {
    const checker::figures now = each->count();
    releases += now.releases;
    blocks += now.quarantined_blocks;
  }
  if (is_first) rounds_left_ = blocks + spare_rounds;
  // Another thread may have been the one to empty a quarantine, so the first is always retried.
  return std::exchange(releases_, releases) != releases;
}

}  // namespace millpond::checking
