#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string_view>

#include "pool/model/world.hpp"

namespace millpond::test::model {

/// One thread's calls on the pool. They go through the ledger, meet the injected faults, and throw
/// `std::logic_error` where a promise is broken.
class client {
 public:
  client(world& shared, std::uint64_t seed) : world_{shared}, roll_{seed} {}

  /// The simulator's hook. It fails only calls that the library makes for a client.
  static int inject_fault(std::string_view call);

  /// Runs calls on the pool; false if they ran out of memory or into a fault.
  bool attempt(const std::function<void(device_pool&)>& calls);

  /// With no stream it is synchronous.
  std::optional<sized_block> allocate(std::optional<stream_ref> stream, std::size_t bytes,
                                      std::size_t alignment, graph_id capturing = no_graph);

  /// `heir` is the graph that keeps the bytes.
  void deallocate(stream_ref stream, const sized_block& freed, graph_id heir = no_graph);

 private:
  void judge(const out_of_memory& error, std::size_t alignment) const;

  world& world_;
  dice roll_;
};

}  // namespace millpond::test::model
