#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "trace/ledger.hpp"

namespace millpond::trace {

/// What was live at the same point of one step.
struct step_sample {
  /// Counted from 1.
  std::uint64_t step = 0;
  std::uint64_t event = 0;
  amount live;
};

enum class trend {
  /// The same in every step, to 0.1%.
  level,
  /// It rose, and then stayed the same.
  warm_up,
  /// It goes up and down.
  uneven,
  /// It rises to the end, and so does the number of blocks.
  more_blocks,
  /// It rises to the end, in no more blocks.
  larger_blocks,
};

struct growing_account {
  std::uint32_t account = 0;
  double bytes_per_step = 0;
  double blocks_per_step = 0;
};

struct step_figures {
  /// The scope that is entered once in each step, as it was first spelt. Empty where the steps
  /// were found from requests that repeat.
  std::string scope;
  /// Evenly spaced, with the first step and the last.
  std::vector<step_sample> samples;
  trace::trend trend = trend::level;
  /// The end of a warm-up, or where a rise is measured from.
  step_sample since;
  /// From `since` to the last step. 0 unless it rises to the end.
  double bytes_per_step = 0;
  double blocks_per_step = 0;
  /// The accounts whose least bytes rise from step to step, fastest first.
  std::vector<growing_account> growing;

  [[nodiscard]] bool grows() const noexcept { return bytes_per_step > 0; }
};

/// Finds a trace's steps in one pass and in bounded memory. It follows many things that might
/// happen once in a step, each with a sample of the live bytes, and keeps the one that was regular.
class step_finder {
 public:
  /// `before` is what was live before this allocation.
  void add(std::string_view scope, std::uint64_t stream, std::uint32_t site, std::uint64_t bytes,
           std::uint64_t event, const amount& before);

  /// Empty if nothing came back regularly at least four times.
  [[nodiscard]] std::optional<step_figures> result(const ledger& books) const;

 private:
  // Places and gaps are counted in allocations.
  struct marker {
    std::uint64_t key = 0;
    std::uint64_t first = 0;
    std::uint64_t last = 0;
    std::uint64_t last_gap = 0;
    std::uint64_t longest_gap = 0;
    // Gaps that were nearly the same as the one before.
    std::uint64_t even_gaps = 0;
    std::uint64_t stride = 1;
    step_sample latest;
    std::vector<step_sample> samples;
    std::string scope;

    [[nodiscard]] double period() const noexcept {
      return static_cast<double>(last - first) / static_cast<double>(latest.step - 1);
    }
  };
  using marker_table = std::vector<marker>;

  void enter(std::string_view scope);
  void hit(marker_table& table, std::uint64_t key, std::string_view scope);
  [[nodiscard]] bool is_stale(const marker& old) const noexcept;
  [[nodiscard]] const marker* best(const marker_table& table, bool of_scopes) const;

  marker_table scopes_;
  marker_table requests_;
  // Threads interleave their scopes, but mostly on streams of their own.
  std::unordered_map<std::uint64_t, std::size_t> scope_of_stream_;
  std::array<std::uint64_t, 3> recent_requests_{};
  std::uint64_t allocations_ = 0;
  step_sample now_;
};

}  // namespace millpond::trace
