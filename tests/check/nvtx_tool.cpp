#include "nvtx_tool.hpp"

#define NVTX_NO_IMPL
#include <nvToolsExtMem.h>

#include <cstdint>
#include <map>

namespace millpond::test::nvtx {
namespace {

using interval_map = std::map<std::uintptr_t, std::uintptr_t>;

interval_map all_heaps;
interval_map all_regions;
std::string complaints;

std::uintptr_t number(const void* pointer) { return reinterpret_cast<std::uintptr_t>(pointer); }

/// The start of the interval that holds all the bytes, or 0.
std::uintptr_t holder(const interval_map& map, std::uintptr_t start, std::size_t bytes) {
  const auto next = map.upper_bound(start);
  if (next == map.begin()) return 0;
  return start + bytes <= std::prev(next)->second ? std::prev(next)->first : 0;
}

bool overlaps(const interval_map& map, std::uintptr_t start, std::uintptr_t end) {
  const auto next = map.lower_bound(start);
  return holder(map, start, 1) != 0 || (next != map.end() && next->first < end);
}

std::uintptr_t add(interval_map& map, const void* description) {
  const auto& added = *static_cast<const nvtxMemVirtualRangeDesc_t*>(description);
  const std::uintptr_t start = number(added.ptr);
  if (overlaps(map, start, start + added.size)) complaints += "an overlap\n";
  map[start] = start + added.size;
  return start;
}

nvtxMemHeapHandle_t add_heap(nvtxDomainHandle_t /*domain*/, const nvtxMemHeapDesc_t* heap) {
  return reinterpret_cast<nvtxMemHeapHandle_t>(add(all_heaps, heap->typeSpecificDesc));
}

void remove_heap(nvtxDomainHandle_t /*domain*/, nvtxMemHeapHandle_t heap) {
  if (overlaps(all_regions, number(heap), all_heaps.at(number(heap)))) complaints += "a leak\n";
  all_heaps.erase(number(heap));
}

void add_region(nvtxDomainHandle_t /*domain*/, const nvtxMemRegionsRegisterBatch_t* batch) {
  const std::uintptr_t start = add(all_regions, batch->regionDescElements);
  if (holder(all_heaps, start, all_regions[start] - start) != number(batch->heap)) {
    complaints += "a region outside its heap\n";
  }
}

void remove_region(nvtxDomainHandle_t /*domain*/, const nvtxMemRegionsUnregisterBatch_t* batch) {
  if (all_regions.erase(number(batch->refElements->pointer)) == 0) complaints += "no such region\n";
}

}  // namespace

bool allows(const void* pointer, std::size_t bytes) {
  return holder(all_regions, number(pointer), bytes) != 0;
}

std::size_t heaps() { return all_heaps.size(); }
std::size_t regions() { return all_regions.size(); }
std::string misuse() { return complaints; }

// NVTX hides its types, and so any function that takes one.
// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" [[gnu::visibility("default")]] int InitializeInjectionNvtxExtension(
    nvtxExtModuleInfo_t* module) {
  std::intptr_t* const slots = module->segments->functionSlots;
  slots[NVTX3EXT_CBID_nvtxMemHeapRegister] = reinterpret_cast<std::intptr_t>(&add_heap);
  slots[NVTX3EXT_CBID_nvtxMemHeapUnregister] = reinterpret_cast<std::intptr_t>(&remove_heap);
  slots[NVTX3EXT_CBID_nvtxMemRegionsRegister] = reinterpret_cast<std::intptr_t>(&add_region);
  slots[NVTX3EXT_CBID_nvtxMemRegionsUnregister] = reinterpret_cast<std::intptr_t>(&remove_region);
  return 1;
}

}  // namespace millpond::test::nvtx
