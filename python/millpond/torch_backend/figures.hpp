#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include <millpond/detail/page_counters.hpp>

#include "forwarding_allocator.hpp"

namespace millpond::torch {

/// PyTorch counts blocks of up to this size as small.
inline constexpr std::size_t most_small_bytes = std::size_t{1} << 20;

/// One device's `memory_stats`: millpond's blocks, those of the private pools, and the pages.
class figures {
 public:
  void add(std::size_t bytes, std::size_t requested) noexcept {
    change(bytes, requested, [](stat& each, std::size_t amount) { each.increase(amount); });
  }
  void remove(std::size_t bytes, std::size_t requested) noexcept {
    change(bytes, requested, [](stat& each, std::size_t amount) { each.decrease(amount); });
  }
  void count_retry() noexcept { ++own_.num_alloc_retries; }
  void count_failure() noexcept { ++own_.num_ooms; }
  void count_synchronization() noexcept { ++own_.num_sync_all_streams; }

  [[nodiscard]] std::size_t allocated_bytes() const noexcept {
    return static_cast<std::size_t>(own_.allocated_bytes[0].current);
  }

  /// Takes in what the private pools have done since the last time, so that peaks cover both. The
  /// native allocator's sums are never reset, so an older reading does no harm.
  void absorb(const api::DeviceStats& native) noexcept {
    for (const column which : shared_columns) {
      for (std::size_t kind = 0; kind < kinds; ++kind) {
        const stat& now = (native.*which)[kind];
        stat& seen = (absorbed_.*which)[kind];
        // Only the net change is known, and either half alone would give a false extreme.
        const std::int64_t added = advance(seen.allocated, now.allocated);
        const std::int64_t freed = advance(seen.freed, now.freed);
        stat& sum = (own_.*which)[kind];
        sum.allocated += added;
        sum.freed += freed;
        sum.current += added - freed;
        sum.peak = std::max(sum.peak, sum.current);
      }
    }
    own_.num_ooms += advance(absorbed_.num_ooms, native.num_ooms);
  }

  /// `foreign_bytes` are segments that a `MemPool` has from an allocator of its own.
  [[nodiscard]] api::DeviceStats read(api::DeviceStats native, const detail::page_counters& pages,
                                      std::size_t foreign_bytes) const {
    for (const column which : shared_columns) native.*which = own_.*which;
    for (std::size_t kind = 0; kind < kinds; ++kind) {
      native.reserved_bytes[kind] = since(pages_at_reset_.bytes[kind], pages.bytes[kind]);
      native.segment[kind] = since(pages_at_reset_.pages[kind], pages.pages[kind]);
    }
    for (const std::size_t kind : {std::size_t{0}, large}) {
      native.reserved_bytes[kind].increase(foreign_bytes);
    }
    native.num_device_alloc = native.segment[0].allocated;
    native.num_device_free = native.segment[0].freed;
    native.num_alloc_retries = own_.num_alloc_retries;
    native.num_ooms = own_.num_ooms;
    native.num_sync_all_streams = own_.num_sync_all_streams;
    return native;
  }

  void reset_peaks() noexcept {
    for (const column which : shared_columns) {
      for (stat& each : own_.*which) each.reset_peak();
    }
  }

  void reset_sums(const detail::page_counters& pages) noexcept {
    for (const column which : shared_columns) {
      for (stat& each : own_.*which) each.reset_accumulated();
    }
    own_.num_alloc_retries = own_.num_ooms = own_.num_sync_all_streams = 0;
    pages_at_reset_ = pages;
  }

 private:
  using stat = c10::CachingAllocator::Stat;
  using column = c10::CachingAllocator::StatArray api::DeviceStats::*;

  // PyTorch's order, and that of `page_counters`: all, small, large.
  static constexpr std::size_t small = 1;
  static constexpr std::size_t large = 2;
  static constexpr std::size_t kinds = 3;
  static constexpr std::array<column, 7> shared_columns{
      &api::DeviceStats::allocation,          &api::DeviceStats::active,
      &api::DeviceStats::allocated_bytes,     &api::DeviceStats::active_bytes,
      &api::DeviceStats::requested_bytes,     &api::DeviceStats::inactive_split,
      &api::DeviceStats::inactive_split_bytes};

  template <class Apply>
  void change(std::size_t bytes, std::size_t requested, Apply apply) noexcept {
    for (const std::size_t kind : {std::size_t{0}, bytes <= most_small_bytes ? small : large}) {
      apply(own_.allocation[kind], 1);
      apply(own_.active[kind], 1);
      apply(own_.allocated_bytes[kind], bytes);
      apply(own_.active_bytes[kind], bytes);
      apply(own_.requested_bytes[kind], requested);
    }
  }

  static std::int64_t advance(std::int64_t& seen, std::int64_t now) noexcept {
    const std::int64_t news = std::max<std::int64_t>(now - seen, 0);
    seen += news;
    return news;
  }

  static stat since(const counter& start, const counter& now) noexcept {
    const std::int64_t added = now.total - start.total;
    return {now.value, now.peak, added, added - (now.value - start.value)};
  }

  api::DeviceStats own_;
  api::DeviceStats absorbed_;
  detail::page_counters pages_at_reset_;
};

}  // namespace millpond::torch
