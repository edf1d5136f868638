#pragma once

// Jobs that look for a small difference between two times. Both sides run in one process and take
// short turns, so that drift in clocks and load falls on both alike.

#include <cstddef>
#include <functional>
#include <string>
#include <vector>

#include "harness/runner.hpp"

namespace millpond::bench {

/// An allocator, and the same under an adaptor.
struct adapted_pair {
  subject_factory bare;
  subject_factory counted;
};

/// Measures what the adaptor adds to a free and allocate pair of `bytes`, on `threads` threads, in
/// `rounds` turns of `turn_seconds`. The job's `upstream` is "pool", or "none" for one that does
/// nothing. A turn ends only when its log is written.
[[nodiscard]] job_runner adaptor_jobs(adapted_pair over_pool, adapted_pair over_nothing);

/// A new file in the temporary folder, for as long as this lives.
class scratch_log {
 public:
  scratch_log();
  scratch_log(const scratch_log&) = delete;
  scratch_log& operator=(const scratch_log&) = delete;
  ~scratch_log();

  [[nodiscard]] const std::string& path() const { return path_; }

 private:
  std::string path_;
};

struct sorter {
  std::string name;
  /// Returns once the keys, which are on the device, are sorted.
  std::function<void(stream_handle, std::size_t* keys, std::size_t count)> sort;
};

/// Each sorter sorts prefixes of a vector of its own, which grow by `step` up to `elements`.
[[nodiscard]] job_runner sort_jobs(std::vector<sorter> sorters);

}  // namespace millpond::bench
