#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <vector>

#include "pool/blocks.hpp"

namespace millpond::test::model {

/// Numbers a capture and the graph that it becomes.
using graph_id = std::uint64_t;
inline constexpr graph_id no_graph = 0;

/// Which physical bytes are taken, by live blocks and by graphs. A claim that breaks the rules
/// throws `std::logic_error`.
class ledger {
 public:
  /// A block that was just allocated. It may lie over what `capturing` itself has freed.
  void claim(block taken, graph_id capturing = no_graph);

  /// A block that is about to be freed. Its bytes stay with `heir`, if there is one.
  void release(block freed, graph_id heir = no_graph);

  /// A graph that is about to be destroyed.
  void release(graph_id graph);

  /// The bytes of all the pages that something is claimed on.
  [[nodiscard]] std::size_t pinned_bytes() const;

 private:
  struct claim_record {
    std::size_t offset = 0;
    std::size_t bytes = 0;
    CUdeviceptr address = 0;
    graph_id graph = no_graph;
  };

  mutable std::mutex mutex_;
  std::map<std::uint64_t, std::vector<claim_record>> by_page_;
};

}  // namespace millpond::test::model
