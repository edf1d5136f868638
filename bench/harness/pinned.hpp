#pragma once

#include <cstddef>
#include <memory>

#include <millpond/stream_ref.hpp>

#include "harness/runner.hpp"

namespace millpond::bench {

/// An allocator of pinned memory under test. It has one block out at a time.
class pinned_subject {
 public:
  pinned_subject() = default;
  pinned_subject(const pinned_subject&) = delete;
  pinned_subject& operator=(const pinned_subject&) = delete;
  virtual ~pinned_subject() = default;

  virtual void* allocate(stream_handle stream, std::size_t bytes) = 0;
  /// Copies from the block may still be queued on the stream.
  virtual void deallocate(stream_handle stream, void* pointer, std::size_t bytes) = 0;
  [[nodiscard]] virtual std::size_t pinned_bytes() const = 0;
  /// Whether a new block may still be in use by earlier work on the stream.
  [[nodiscard]] virtual bool host_must_wait() const { return false; }
};

using pinned_factory = std::unique_ptr<pinned_subject> (*)();

template <class Subject>
std::unique_ptr<pinned_subject> make_pinned() {
  return std::make_unique<Subject>();
}

/// Runs two kinds of job. `pinned` takes `bytes` from each of `repeats` fresh allocators, and
/// copies them both ways. `staging` makes passes of `steps` blocks from `min_bytes` to `max_bytes`,
/// and allocates, fills, copies and frees each.
[[nodiscard]] job_runner pinned_jobs(pinned_factory make);

}  // namespace millpond::bench
