#pragma once

#include <optional>
#include <vector>

#include "pool/stock.hpp"

namespace millpond {

/// Who a block is for, and so which memory it may have.
struct requester {
  /// The lane of the stream that the call was given, pinned. Null in a capture.
  lane* caller = nullptr;
  /// Whose free ranges it may use without a wait, besides the clean ones.
  owner_id own = owner_id::clean;
  /// Whether the caller's stream can be made to wait for other streams' fences.
  bool can_wait = false;
};

/// One request that neither a cache nor the heap could meet at once. It tries the cheapest ways
/// first, and fails only when no idle memory is left that it can reach.
class search {
 public:
  search(stock& shared, pool_lock& lock, const need& wanted, const requester& who)
      : stock_{shared}, lock_{lock}, wanted_{wanted}, who_{who} {}

  /// The block is taken from the heap, but in no table yet. Throws `cuda_error`.
  [[nodiscard]] std::optional<block> run();

  [[nodiscard]] const shortage& why() const noexcept { return why_; }

 private:
  using result = std::optional<block>;
  /// The worst kind of fence that it will wait for; empty for none.
  using patience = std::optional<fence_timing>;

  result without_waiting();
  result from_all_caches();
  result from_bulk_of_cache();
  result instead_of_failing();

  result fit();
  result fit_others(patience waits);
  result borrow_from_large_zone(patience waits);
  result grow(std::size_t budget, patience waits);
  result from_runs(const std::vector<extent>& runs);
  result move_pages(std::vector<extent> runs, std::size_t least, patience waits);
  result build(page_mover::layout chosen);
  result take(extent place);

  void release_outgrown_chunks();
  void flush_own();
  bool collect();
  void adopt_parked();
  void wait_for(std::span<const extent> pieces);
  void wait_for(const hold& uses);
  [[nodiscard]] range_filter usable(patience waits) const;
  [[nodiscard]] range_id best_fit(zone where, std::size_t bytes, patience waits) const;
  [[nodiscard]] std::size_t slack(bool with_reserve) const noexcept;
  [[nodiscard]] bool is_small() const noexcept { return wanted_.where() == zone::small; }

  stock& stock_;
  pool_lock& lock_;
  need wanted_;
  requester who_;
  shortage why_;
};

}  // namespace millpond
