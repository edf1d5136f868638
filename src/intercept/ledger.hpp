#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <vector>

#include <millpond/device_pool.hpp>
#include <millpond/stream.hpp>

#include "driver/driver.hpp"
#include "support/bytes.hpp"

// Which devices are served from their default pools, and which blocks a program has of them.
namespace millpond::intercept {

/// What `cuMemAlloc` gives in practice, and textures need.
inline constexpr std::size_t block_alignment = 512;

/// The driver starts each larger block on a page, and network libraries register them as such.
constexpr std::size_t alignment_for(std::size_t bytes) noexcept {
  return bytes > mib ? 64 * kib : block_alignment;
}

/// It lives as long as the process.
struct served_device {
  served_device(device_id id, CUcontext primary);

  const device_id device;
  CUcontext const context;  // NOLINT(misc-misplaced-const)
  const bool is_integrated;
  device_pool pool;
  /// It has no work of the program's. Blocks that are idle come from it and go back on it.
  std::optional<stream> quiet;
  declaration declared;

  /// The driver's default pool, from the first stream-ordered block on.
  std::atomic<CUmemoryPool> driver_pool{nullptr};
  /// The live stream-ordered blocks, and the two peaks of them that a program can reset.
  std::atomic<std::size_t> ordered_bytes{0};
  std::atomic<std::size_t> most_used_bytes{0};
  std::atomic<std::size_t> most_reserved_bytes{0};

  std::atomic<std::size_t> live_bytes{0};
  /// What the pool has grown by for these requests, as against those of a framework's plug-in.
  std::atomic<std::size_t> grown_bytes{0};
  /// The pool has grown since the device was last seen to have room for the driver's own needs.
  std::atomic<bool> may_lack_margin{false};
};

struct served_block {
  /// Null for another process's block, which an IPC handle has opened.
  served_device* home = nullptr;
  CUdeviceptr address = 0;
  std::size_t bytes = 0;
  /// No other block ever has it, nor does an allocation of the driver's.
  unsigned long long id = 0;
  bool is_stream_ordered = false;
  bool syncs_memory_operations = false;
};

/// Null unless the context is a primary one whose device is served. The first call for a
/// device makes its pool.
[[nodiscard]] served_device* server_of(CUcontext context);
/// Those that have a pool and have not been reset.
[[nodiscard]] std::vector<served_device*> served_devices();
[[nodiscard]] device_id device_of(CUcontext context);

/// Opens all pools to a device that may use their blocks, now and later.
void admit_device(device_id user);
/// Notes that a free on `owner` must also wait for the work of `reader`.
void add_reader(device_id owner, CUcontext reader);
[[nodiscard]] std::vector<CUcontext> readers_of(device_id owner);

/// Gives all of the device's blocks and pages back, and never uses its pool again.
void retire(device_id device);

/// Gives it an id, unless it has one.
void enter(served_block block);
/// Takes out the block that starts there, if it is this process's own.
[[nodiscard]] std::optional<served_block> withdraw(CUdeviceptr address);
void withdraw_opened(CUdeviceptr address);
[[nodiscard]] std::optional<served_block> block_around(CUdeviceptr inside);
void note_synced_operations(CUdeviceptr address, bool are_synced);

/// Counts a new block as live, until `give_back`.
void count_as_live(const served_block& block) noexcept;
/// Frees a block that was withdrawn.
void give_back(const served_block& block, stream_ref after) noexcept;

}  // namespace millpond::intercept
