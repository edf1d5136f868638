#pragma once

// What the threads of one run of the model share.

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <mutex>
#include <optional>
#include <shared_mutex>
#include <thread>
#include <vector>

#include "pool/blocks.hpp"
#include "pool/model/ledger.hpp"
#include "pool/model/run.hpp"

namespace millpond::test::model {

/// The same numbers with every standard library, which <random>'s distributions don't promise.
class dice {
 public:
  explicit dice(std::uint64_t seed) : state_{seed} {}

  /// SplitMix64.
  std::uint64_t next() {
    std::uint64_t mixed = state_ += 0x9e3779b97f4a7c15;
    mixed = (mixed ^ (mixed >> 30)) * 0xbf58476d1ce4e5b9;
    mixed = (mixed ^ (mixed >> 27)) * 0x94d049bb133111eb;
    return mixed ^ (mixed >> 31);
  }
  std::size_t below(std::size_t bound) { return next() % bound; }
  bool one_in(std::size_t odds) { return below(odds) == 0; }

  template <class Value>
  Value among(std::initializer_list<Value> values) {
    return values.begin()[below(values.size())];
  }

 private:
  std::uint64_t state_;
};

/// Gates that all open when a thread blocks, since the pool is free to wait for their work.
class gate_keeper {
 public:
  gate_keeper();

  void close(CUstream stream);
  void open_oldest();
  void open_all();

 private:
  std::mutex mutex_;
  std::deque<sim::gate> gates_;
  std::jthread watcher_;
};

struct sized_block : block {
  std::size_t alignment = default_alignment;
};

/// A block on its way to another thread.
struct parcel {
  sized_block content;
  owned_event sent;
};

struct world {
  /// Rolls the capacity, and whether the limit, the headroom or the device imposes it.
  world(const plan& chosen, dice& roll);

  plan settings;
  std::size_t capacity;
  device_pool pool;
  ledger memory;
  gate_keeper gates;
  /// Captures share it and a trim, which would ruin them, has it alone.
  std::shared_mutex capturing;
  std::atomic<graph_id> last_graph{no_graph};

  std::mutex mailbox_mutex;
  std::vector<parcel> mailbox;
};

}  // namespace millpond::test::model
