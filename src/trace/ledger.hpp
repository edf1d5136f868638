#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace millpond::trace {

/// The ways to divide up the live bytes. A block counts in one account of each.
enum class facet : std::uint8_t { scope, site, stream, size, region, category };
inline constexpr std::size_t facet_count = 6;
using account_ids = std::array<std::uint32_t, facet_count>;

struct amount {
  std::uint64_t bytes = 0;
  std::uint64_t blocks = 0;
};

struct account {
  trace::facet facet = facet::scope;
  /// As in the trace, so not yet printable. Empty where a block has no such name.
  std::string name;
  /// Of a size account: its blocks have more than half of this many bytes, and at most this many.
  std::uint64_t size_bound = 0;
  std::uint64_t allocations = 0;
  std::uint64_t peak_bytes = 0;
};

struct share : amount {
  std::uint32_t account = 0;
};

/// What was live at one moment: the accounts of every facet that had anything, largest first.
using make_up = std::vector<share>;

/// Keeps the live bytes of each scope, site, stream, size class, region and category. A moment can
/// be marked in O(1) and read later, since an account saves its figures when it first changes after
/// the mark.
class ledger {
 public:
  enum class mark : std::uint8_t { peak, awake_peak, failure, stretch };

  /// Opens the accounts that are new. Past the limits on names, new ones share an account.
  account_ids find(std::string_view scope, std::string_view site, std::uint64_t stream,
                   std::uint64_t bytes, std::string_view region, std::string_view category);
  /// The reader limits the regions, so each has its own.
  std::uint32_t find_region(std::string_view name);
  /// `event` counts from 1, and never falls.
  void add(const account_ids& ids, std::uint64_t bytes, std::uint64_t event);
  void remove(const account_ids& ids, std::uint64_t bytes, std::uint64_t event);

  void set(mark which) noexcept { ++stamps_[static_cast<std::size_t>(which)]; }
  /// With no more than `most` accounts of each facet.
  [[nodiscard]] make_up at(mark which, std::size_t most = SIZE_MAX) const;
  [[nodiscard]] make_up now() const;

  /// The least that was live from about event `first` to about `last`: to 1/64 of all events.
  [[nodiscard]] amount floor(std::uint32_t id, std::uint64_t first, std::uint64_t last) const;
  /// The latest event up to this one that `floor` takes exactly.
  [[nodiscard]] std::uint64_t round_down(std::uint64_t event) const noexcept {
    return event >> period_bits_ << period_bits_;
  }
  /// Forgets the floors, so that events may be counted from 1 again.
  void restart();

  [[nodiscard]] const std::vector<account>& accounts() const noexcept { return accounts_; }
  /// Whether some names had to share an account.
  [[nodiscard]] bool is_overfull() const noexcept { return overfull_; }

 private:
  static constexpr std::size_t mark_count = 4;

  struct balance {
    amount live;
    std::array<amount, mark_count> marked{};
    std::array<std::uint64_t, mark_count> stamps{};
    // The least of each period, from the first up to the one of the last change.
    std::vector<amount> floors;
  };
  struct name_hash : std::hash<std::string_view> {
    using is_transparent = void;
  };
  using name_map = std::unordered_map<std::string, std::uint32_t, name_hash, std::equal_to<>>;

  std::uint32_t open(facet kind, std::string name);
  std::uint32_t find_name(facet kind, name_map& names, std::string_view name);
  std::uint32_t find_unlimited(facet kind, name_map& names, std::string_view name);
  balance& prepare(std::uint32_t id, std::size_t period);
  std::size_t period_of(std::uint64_t event);
  template <class Read>
  make_up collect(Read read, std::size_t most) const;

  std::vector<account> accounts_;
  std::vector<balance> balances_;
  name_map scopes_;
  name_map sites_;
  name_map regions_;
  name_map categories_;
  std::unordered_map<std::uint64_t, std::uint32_t> streams_;
  std::unordered_map<std::uint64_t, std::uint32_t> sizes_;
  std::size_t name_bytes_ = 0;
  bool overfull_ = false;
  std::array<std::uint64_t, mark_count> stamps_{};
  // A period has 2^this events.
  unsigned period_bits_ = 0;
};

}  // namespace millpond::trace
