#pragma once

// What stands behind the driver's handles.

#include <cuda.h>

#include <bitset>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include <millpond_simulator/control.hpp>

#include "contents.hpp"
#include "happens_before.hpp"
#include "scheduler.hpp"

struct CUgreenCtx_st;

namespace millpond::simulator {

/// `CUgreenCtx`, which the headers of CUDA 12.0 lack.
using green_handle = CUgreenCtx_st*;

inline constexpr std::size_t max_devices = 64;
inline constexpr std::size_t granularity = std::size_t{2} << 20;

struct capture;
struct context;

struct device {
  int ordinal = 0;
  device_spec spec;
  std::size_t foreign_bytes = 0;
  memory_figures memory;
  context* primary = nullptr;
  bool is_primary_retained = false;
  CUmemoryPool default_pool = nullptr;

  [[nodiscard]] std::size_t free_bytes() const {
    const std::size_t used = foreign_bytes + memory.held_bytes;
    return used < spec.total_bytes ? spec.total_bytes - used : 0;
  }
  [[nodiscard]] bool can_reach(const device& peer) const {
    return this != &peer && spec.peer_access && peer.spec.peer_access;
  }
};

/// A place in a stream: when it is reached, and which accesses come before it.
struct stream_point {
  milestone when;
  vector_clock clock;
};

/// A place in a capture: the nodes that the next one depends on.
struct capture_point {
  std::shared_ptr<capture> owner;
  std::set<std::size_t> tails;
};

struct stream : std::enable_shared_from_this<stream> {
  std::uint64_t id = 0;
  context* home = nullptr;
  /// Whether it is ordered with the legacy stream. False for that stream itself.
  bool blocking = false;
  /// By `cuGreenCtxStreamCreate`.
  bool made_by_green_call = false;
  std::optional<std::uint64_t> lag;

  std::shared_ptr<timeline> line = std::make_shared<timeline>();
  vector_clock clock;
  lane_id lane = no_lane;
  capture_point capturing;

  /// The context's `legacy_epoch` when this blocking stream last queued something.
  std::uint64_t legacy_epoch = 0;
  bool in_unsynchronized = false;

  [[nodiscard]] stream_point end() const { return {scheduler::end_of(line), clock}; }
};

struct context {
  device* owner = nullptr;
  /// Null unless it is a green context.
  green_handle green = nullptr;
  /// It stays in the table, as threads may still have it current.
  bool destroyed = false;
  unsigned flags = 0;
  std::shared_ptr<stream> legacy;
  std::set<const context*> peers;
  /// Goes up each time the legacy stream queues something.
  std::uint64_t legacy_epoch = 1;
  // These two lists let a call skip the streams that have done nothing since the last such call.
  std::vector<std::shared_ptr<stream>> blocking_since_legacy;
  std::vector<std::shared_ptr<stream>> unsynchronized;
};

struct event {
  context* home = nullptr;
  bool recorded = false;
  stream_point point;
  capture_point captured;
};

/// Physical memory. It counts as held while a handle or a mapping refers to it.
struct page {
  std::uint64_t id = 0;
  /// Null for pinned and managed memory, and for a host page.
  device* owner = nullptr;
  std::size_t bytes = 0;
  bool rdma = false;
  bool is_exportable = false;
  /// The file that holds its bytes once it has been exported; else -1. `host_storage` owns it.
  int file = -1;
  access_history history;
  sparse_contents contents;
  /// Where the bytes of pinned, managed and shared memory are, in place of `contents`.
  std::byte* host = nullptr;
  std::shared_ptr<void> host_storage;
};

/// A pool of the driver's. Its blocks keep it alive.
struct memory_pool {
  device* owner = nullptr;
  std::size_t live_bytes = 0;
  std::size_t held_bytes = 0;
  std::size_t release_threshold = 0;
  std::size_t peak_live_bytes = 0;
  std::size_t peak_held_bytes = 0;
};

enum class origin {
  page,
  allocation,
  managed,
  host_allocation,
  registration,
  pool,
  /// From a pool, in a capture.
  graph,
  /// The same, and freed there: it lasts as long as the graph.
  freed_in_graph,
};

struct mapping {
  std::shared_ptr<page> backing;
  origin made_by = origin::page;
  /// Null for mapped pages and pools. Peers reach `cuMemAlloc` memory through it, not by rights.
  context* allocated_in = nullptr;
  std::shared_ptr<memory_pool> pool;
  std::bitset<max_devices> readers;
  std::bitset<max_devices> writers;
  /// The accesses made through these addresses.
  vector_clock uses;

  [[nodiscard]] bool is_pinned() const {
    return made_by == origin::host_allocation || made_by == origin::registration;
  }
  /// Null for a host page.
  [[nodiscard]] const device* home_device() const {
    return allocated_in != nullptr ? allocated_in->owner : backing->owner;
  }
};

struct memory_access {
  std::uintptr_t address = 0;
  std::size_t bytes = 0;
  access_kind kind = access_kind::write;
};

/// One piece of queued work: a copy if it has a source, a memset if it has a fill.
struct operation {
  memory_access target;
  std::optional<std::uintptr_t> source = std::nullopt;
  std::optional<byte_pair> fill = std::nullopt;
  /// An allocation, a free or a peer copy, which a stream of any device may make.
  bool needs_no_rights = false;
};

/// The last reference to go queues the destructor.
struct user_object {
  CUhostFn destructor = nullptr;
  void* argument = nullptr;
  /// Complete by the time the destructor runs, which is how the host learns of it.
  vector_clock launches;
};

struct graph {
  struct node {
    operation work;
    const context* home = nullptr;
    std::set<std::size_t> dependencies;
  };

  std::vector<node> nodes;
  std::vector<std::shared_ptr<user_object>> user_objects;
  /// Blocks of the driver's pools that it both allocates and frees.
  std::vector<std::shared_ptr<void>> memory;
};

struct executable {
  graph contents;
  stream_point last_launch;
};

struct capture {
  std::uint64_t id = 0;
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  std::uint64_t thread_id = 0;
  CUgraph graph_handle = nullptr;
  /// The stream that began it is first. Empty once it has ended.
  std::vector<stream*> members;
  bool invalidated = false;
};

struct thread_state {
  std::uint64_t id = 0;
  std::vector<context*> context_stack;
  CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  /// One for each context that it was used in.
  std::vector<std::shared_ptr<stream>> per_thread_streams;
};

}  // namespace millpond::simulator
