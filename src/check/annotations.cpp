#include "check/annotations.hpp"

#include <nvToolsExtMem.h>

#include <algorithm>

#include "driver/scopes.hpp"

namespace millpond::checking {
namespace {

template <class Description>
Description blank() noexcept {
  Description description{};
  description.extCompatID = NVTX_EXT_COMPATID_MEM;
  description.structSize = sizeof description;
  return description;
}

}  // namespace

annotated_chunks::annotated_chunks(device_id device)
    : plain_{make_device_chunks(device)}, context_{driver::primary_context(device)} {
  const driver::context_scope scope{context_};
  domain_ = nvtxDomainCreateA("millpond");
}

std::uintptr_t annotated_chunks::acquire(std::size_t bytes) {
  const driver::context_scope scope{context_};
  const std::uintptr_t address = plain_->acquire(bytes);
  open(address, bytes);
  return address;
}

void annotated_chunks::open(std::uintptr_t address, std::size_t bytes) {
  const nvtxMemVirtualRangeDesc_t whole{bytes, reinterpret_cast<void*>(address)};
  auto description = blank<nvtxMemHeapDesc_t>();
  description.usage = NVTX_MEM_HEAP_USAGE_TYPE_SUB_ALLOCATOR;
  description.type = NVTX_MEM_TYPE_VIRTUAL_ADDRESS;
  description.typeSpecificDescSize = sizeof whole;
  description.typeSpecificDesc = &whole;
  const std::lock_guard lock{mutex_};
  chunks_[address].handle = nvtxMemHeapRegister(domain_, &description);
}

void annotated_chunks::release(std::uintptr_t address, std::size_t bytes) {
  const driver::context_scope scope{context_};
  {
    // First, since once the driver has the chunk, another thread may be given its address.
    const std::lock_guard lock{mutex_};
    chunk& leaving = chunks_.at(address);
    remove_regions(leaving, {address, address + bytes});
    nvtxMemHeapUnregister(domain_, leaving.handle);
    chunks_.erase(address);
  }
  try {
    plain_->release(address, bytes);
  } catch (...) {
    open(address, bytes);
    throw;
  }
}

void annotated_chunks::add(const guarded_block& block) {
  const std::lock_guard lock{mutex_};
  chunk& in = chunk_of(block);
  const interval used{block.address, block.end()};
  if (block.skips_quarantine) return add_region(in, remove_regions(in, used));
  clear(in, {block.base, block.back()});
  add_region(in, used);
}

void annotated_chunks::remove(const guarded_block& block) {
  if (block.skips_quarantine) return;
  const std::lock_guard lock{mutex_};
  clear(chunk_of(block), {block.address, block.end()});
}

annotated_chunks::chunk& annotated_chunks::chunk_of(const guarded_block& block) {
  return std::prev(chunks_.upper_bound(block.base))->second;
}

void annotated_chunks::clear(chunk& in, interval area) {
  const interval removed = remove_regions(in, area);
  if (removed.start < area.start) add_region(in, {removed.start, area.start});
  if (area.end < removed.end) add_region(in, {area.end, removed.end});
}

void annotated_chunks::add_region(chunk& in, interval added) {
  in.regions.emplace(added.start, added.end);
  const nvtxMemVirtualRangeDesc_t region{added.end - added.start,
                                         reinterpret_cast<void*>(added.start)};
  auto batch = blank<nvtxMemRegionsRegisterBatch_t>();
  batch.regionType = NVTX_MEM_TYPE_VIRTUAL_ADDRESS;
  batch.heap = in.handle;
  batch.regionCount = 1;
  batch.regionDescElementSize = sizeof region;
  batch.regionDescElements = &region;
  nvtxMemRegionsRegister(domain_, &batch);
}

annotated_chunks::interval annotated_chunks::remove_regions(chunk& in, interval area) {
  interval covered = area;
  auto next = in.regions.upper_bound(area.start);
  if (next != in.regions.begin() && std::prev(next)->second > area.start) --next;
  for (; next != in.regions.end() && next->first < area.end; next = in.regions.erase(next)) {
    covered = {std::min(covered.start, next->first), std::max(covered.end, next->second)};
    const nvtxMemRegionRef_t region{.pointer = reinterpret_cast<void*>(next->first)};
    auto batch = blank<nvtxMemRegionsUnregisterBatch_t>();
    batch.refType = NVTX_MEM_REGION_REF_TYPE_POINTER;
    batch.refCount = 1;
    batch.refElementSize = sizeof region;
    batch.refElements = &region;
    nvtxMemRegionsUnregister(domain_, &batch);
  }
  return covered;
}

}  // namespace millpond::checking
