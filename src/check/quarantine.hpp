#pragma once

#include <cstddef>
#include <list>
#include <memory>

#include "check/inspector.hpp"
#include "pool/pool_layer.hpp"

namespace millpond::checking {

/// Freed blocks that the core still counts as live. The stream of a free may be gone by the time
/// that its block leaves, so a block leaves on whichever stream is at hand and behind its fences.
/// It needs a `call_scope`.
class quarantine {
 public:
  /// Without an inspector, it only delays reuse.
  quarantine(pool_layer& core, fence_queues& fences, inspector* checks, std::size_t most_bytes)
      : core_{core}, fences_{fences}, checks_{checks}, most_bytes_{most_bytes} {}

  /// Takes a block that was freed on `on`, whose fences are those of its other users. If this
  /// throws, the block is still the caller's.
  void admit(const shared_block& block, open_stream on);

  /// Poisons the blocks whose other users have finished, and lets the oldest go down to the bound.
  /// This never makes the stream wait.
  void tidy(open_stream on);

  /// Gives the core every block that the stream need not wait for.
  void release_ready(open_stream on);

  /// These make the stream wait.
  void release_largest(open_stream on);
  void release_all(open_stream on);

  /// An event that the largest block is waiting for; null if there is none.
  [[nodiscard]] std::shared_ptr<const driver::event> awaited() const;

  [[nodiscard]] std::size_t blocks() const noexcept { return sealed_.size() + shared_.size(); }
  [[nodiscard]] std::size_t bytes() const noexcept { return sealed_bytes_ + shared_bytes_; }
  /// How many have left so far.
  [[nodiscard]] std::uint64_t releases() const noexcept { return releases_; }

 private:
  using block_list = std::list<shared_block>;

  void seal(const shared_block& block, open_stream on);
  void follow(guarded_block& block, open_stream on);
  void release_ready_above(std::size_t keep, open_stream on);
  void hand_over(guarded_block& block, open_stream on) noexcept;
  [[nodiscard]] shared_block largest() const;

  pool_layer& core_;
  fence_queues& fences_;
  inspector* checks_;
  std::size_t most_bytes_;

  /// The oldest first, each behind one fence.
  block_list sealed_;
  /// Other streams are still using these. The stream of the free mustn't wait for them, since they
  /// may be waiting for it, so the poison comes later.
  block_list shared_;
  std::size_t sealed_bytes_ = 0;
  std::size_t shared_bytes_ = 0;
  std::uint64_t releases_ = 0;
};

}  // namespace millpond::checking
