#include "pool/cost_meter.hpp"

#include <link.h>
#include <unwind.h>

#include <algorithm>
#include <cstdlib>
#include <new>
#include <span>
#include <stdexcept>

#include "support/driver.hpp"
#include "support/simulation.hpp"

namespace millpond::test {
namespace {

struct code_range {
  [[nodiscard]] bool contains(std::uintptr_t address) const { return address - start < bytes; }

  std::uintptr_t start = 0;
  std::size_t bytes = 0;
};

code_range find_simulator() {
  const auto visit = [](dl_phdr_info* library, std::size_t /*size*/, void* found) {
    for (const ElfW(Phdr) & part : std::span{library->dlpi_phdr, library->dlpi_phnum}) {
      const code_range range{library->dlpi_addr + part.p_vaddr, part.p_memsz};
      if (part.p_type == PT_LOAD && range.contains(reinterpret_cast<std::uintptr_t>(cu().init))) {
        *static_cast<code_range*>(found) = range;
        return 1;
      }
    }
    return 0;
  };
  // Loads the entry points, which can't be done while the loader is locked.
  std::ignore = cu();
  code_range found;
  if (dl_iterate_phdr(visit, &found) == 0) throw std::logic_error{"the simulator isn't loaded"};
  return found;
}

struct heap_meter {
  // The direct caller doesn't tell, since libraries share the standard containers' code.
  void note_allocation() {
    const auto visit = [](_Unwind_Context* frame, void* self) {
      heap_meter& meter = *static_cast<heap_meter*>(self);
      if (!meter.simulator.contains(_Unwind_GetIP(frame))) return _URC_NO_REASON;
      --meter.allocations;
      return _URC_END_OF_STACK;
    };
    ++allocations;
    _Unwind_Backtrace(visit, this);
  }

  code_range simulator = find_simulator();
  std::uint64_t allocations = 0;
};

thread_local heap_meter* running_meter = nullptr;

void* counted(void* memory) {
  if (memory == nullptr) throw std::bad_alloc{};
  if (running_meter != nullptr) running_meter->note_allocation();
  return memory;
}

}  // namespace

costs measure(const std::function<void()>& body) {
  struct session {
    session() {
      sim::set_hook([this](std::string_view call) {
        ++counts[call];
        return 0;
      });
      running_meter = &heap;
    }
    session(const session&) = delete;
    session& operator=(const session&) = delete;
    ~session() {
      running_meter = nullptr;
      sim::set_hook({});
    }

    costs counts;
    heap_meter heap;
  } running;
  body();
  running_meter = nullptr;
  running.counts[heap_allocations] = running.heap.allocations;
  return running.counts;
}

}  // namespace millpond::test

// Inlined, these would look to GCC like a mix of new and free.
[[gnu::noinline]] void* operator new(std::size_t bytes) {
  return millpond::test::counted(std::malloc(std::max<std::size_t>(bytes, 1)));
}

[[gnu::noinline]] void* operator new(std::size_t bytes, std::align_val_t alignment) {
  const auto step = static_cast<std::size_t>(alignment);
  return millpond::test::counted(std::aligned_alloc(step, (bytes / step + 1) * step));
}

[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t /*bytes*/) noexcept { operator delete(memory); }
void operator delete(void* memory, std::align_val_t /*alignment*/) noexcept {
  operator delete(memory);
}
void operator delete(void* memory, std::size_t /*bytes*/, std::align_val_t /*alignment*/) noexcept {
  operator delete(memory);
}
