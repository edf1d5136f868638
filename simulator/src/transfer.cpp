// Entry points for copies and memsets, and the movement of their bytes.

#include "transfer.hpp"

#include <algorithm>
#include <bit>

#include "dispatch.hpp"

namespace millpond::simulator {
namespace {

/// Part of one page, or else pageable memory.
struct extent {
  std::weak_ptr<page> backing;
  std::size_t offset = 0;
  std::size_t bytes = 0;
  std::byte* pageable = nullptr;
};

std::vector<extent> extents_of(machine& sim, std::uintptr_t address, std::size_t bytes) {
  if (is_pageable(sim, address)) return {{{}, 0, bytes, reinterpret_cast<std::byte*>(address)}};
  std::vector<extent> extents;
  for (auto at = sim.mapping_at(address);
       bytes != 0 && at != sim.mappings.end() && at->first <= address; ++at) {
    const std::size_t offset = address - at->first;
    const std::size_t length = std::min(bytes, at->second.backing->bytes - offset);
    extents.push_back({at->second.backing, offset, length, nullptr});
    address += length;
    bytes -= length;
  }
  return extents;
}

byte_runs gather(const std::vector<extent>& extents) {
  byte_runs runs;
  for (const extent& part : extents) {
    const std::shared_ptr<page> backing = part.backing.lock();
    if (part.pageable != nullptr) {
      runs.push_back(byte_run::copy_of(part.pageable, part.bytes));
    } else if (backing == nullptr) {
      break;
    } else if (backing->host != nullptr) {
      runs.push_back(byte_run::copy_of(backing->host + part.offset, part.bytes));
    } else {
      backing->contents.read(part.offset, part.bytes, runs);
    }
  }
  return runs;
}

void store(const extent& part, std::size_t skipped, const byte_run& run) {
  const std::shared_ptr<page> backing = part.backing.lock();
  if (part.pageable != nullptr) {
    run.copy_to(part.pageable + skipped);
  } else if (backing != nullptr && backing->host != nullptr) {
    run.copy_to(backing->host + part.offset + skipped);
  } else if (backing != nullptr) {
    backing->contents.write(part.offset + skipped, run);
  }
}

void scatter(const byte_runs& runs, const std::vector<extent>& extents) {
  auto run = runs.begin();
  std::size_t used = 0;
  for (const extent& part : extents) {
    for (std::size_t done = 0; done < part.bytes && run != runs.end();) {
      const std::size_t length = std::min(part.bytes - done, run->bytes - used);
      store(part, done, run->slice(used, length));
      done += length;
      used += length;
      if (used == run->bytes) {
        ++run;
        used = 0;
      }
    }
  }
}

bool is_pinned(machine& sim, std::uintptr_t address) {
  const auto at = sim.mapping_at(address);
  return at != sim.mappings.end() && at->second.is_pinned();
}

void require_one_registration(machine& sim, std::uintptr_t address, std::size_t bytes) {
  if (!is_pinned(sim, address)) return;
  const auto at = sim.mapping_at(address);
  require(bytes <= at->second.backing->bytes - (address - at->first));
}

CUresult memcpy_async(call& sim, CUdeviceptr target, CUdeviceptr source, std::size_t bytes,
                      CUstream handle) {
  stream& queue = sim.find_stream(handle);
  if (bytes == 0) return CUDA_SUCCESS;
  require(target != 0 && source != 0);
  require_one_registration(*sim, target, bytes);
  require_one_registration(*sim, source, bytes);
  sim->submit(queue, {{target, bytes, access_kind::write}, source, std::nullopt});
  const bool from_host = is_pageable(*sim, source) || is_pinned(*sim, source);
  const bool synchronous = is_pageable(*sim, target) || (from_host && is_pinned(*sim, target));
  if (synchronous && queue.capturing.owner == nullptr) sim.wait_for(queue.end());
  return CUDA_SUCCESS;
}

CUresult memcpy_peer_async(call& sim, CUdeviceptr target, CUcontext /*target_context*/,
                           CUdeviceptr source, CUcontext /*source_context*/, std::size_t bytes,
                           CUstream handle) {
  stream& queue = sim.find_stream(handle);
  if (bytes == 0) return CUDA_SUCCESS;
  require(!is_pageable(*sim, target) && !is_pageable(*sim, source));
  sim->submit(queue, {{target, bytes, access_kind::write}, source, std::nullopt, true});
  return CUDA_SUCCESS;
}

CUresult fill_async(call& sim, CUdeviceptr address, byte_pair value, std::size_t bytes,
                    CUstream handle) {
  stream& queue = sim.find_stream(handle);
  if (bytes == 0) return CUDA_SUCCESS;
  require(!is_pageable(*sim, address));
  require_one_registration(*sim, address, bytes);
  sim->submit(queue, {{address, bytes, access_kind::write}, std::nullopt, value});
  return CUDA_SUCCESS;
}

CUresult memset_async(call& sim, CUdeviceptr address, unsigned char value, std::size_t bytes,
                      CUstream handle) {
  return fill_async(sim, address, {std::byte{value}, std::byte{value}}, bytes, handle);
}

CUresult memset_pairs_async(call& sim, CUdeviceptr address, unsigned short value, std::size_t pairs,
                            CUstream handle) {
  require(address % 2 == 0);
  return fill_async(sim, address, std::bit_cast<byte_pair>(value), 2 * pairs, handle);
}

}  // namespace

bool is_pageable(machine& sim, std::uintptr_t address) {
  return !address_space::contains(address) && sim.mapping_at(address) == sim.mappings.end();
}

effect plan_transfer(machine& sim, const operation& work, bool staged) {
  if (!work.source && !work.fill) return {};
  const std::size_t bytes = work.target.bytes;
  std::vector<extent> target = extents_of(sim, work.target.address, bytes);
  byte_runs runs;
  if (work.fill) {
    runs.push_back({bytes, *work.fill, nullptr});
  } else if (work.source) {
    std::vector<extent> source = extents_of(sim, *work.source, bytes);
    if (!staged || !is_pageable(sim, *work.source) || is_pageable(sim, work.target.address)) {
      return [from = std::move(source), to = std::move(target)] { scatter(gather(from), to); };
    }
    runs = gather(source);
  }
  return [from = std::move(runs), to = std::move(target)] { scatter(from, to); };
}

void add_transfer_calls(entry_table& table) {
  add<memcpy_async>(table, "cuMemcpyAsync");
  add<memcpy_peer_async>(table, "cuMemcpyPeerAsync");
  add<memset_async>(table, "cuMemsetD8Async");
  add<memset_pairs_async>(table, "cuMemsetD16Async");
}

}  // namespace millpond::simulator
