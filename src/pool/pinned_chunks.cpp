#include "pool/pinned_chunks.hpp"

#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <fstream>
#include <map>
#include <mutex>
#include <string>
#include <system_error>
#include <thread>
#include <vector>

#include "driver/host_memory.hpp"
#include "driver/scopes.hpp"

namespace millpond {
namespace {

constexpr std::size_t huge_page = 2 * mib;
constexpr std::size_t small_page = 4 * kib;

/// Anonymous memory that starts on a huge page.
class host_mapping {
 public:
  explicit host_mapping(std::size_t bytes) : bytes_{bytes + huge_page} {
    start_ = mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start_ == MAP_FAILED) {
      throw driver::refusal{"mmap: " + std::generic_category().message(errno)};
    }
    // Both are advice. Without the second, a fork could give the device's page to the child.
    static_cast<void>(madvise(start_, bytes_, MADV_HUGEPAGE));
    static_cast<void>(madvise(start_, bytes_, MADV_DONTFORK));
  }
  host_mapping(const host_mapping&) = delete;
  host_mapping& operator=(const host_mapping&) = delete;
  ~host_mapping() {
    if (munmap(start_, bytes_) != 0)
      report_fault(error_kind::other_failure, start_, "munmap failed");
  }

  [[nodiscard]] char* data() const noexcept {
    return reinterpret_cast<char*>(round_up(reinterpret_cast<std::uintptr_t>(start_), huge_page));
  }

 private:
  void* start_;
  std::size_t bytes_;
};

std::size_t usable_cores() noexcept {
  cpu_set_t cores{};
  if (sched_getaffinity(0, sizeof cores, &cores) != 0) return 1;
  return static_cast<std::size_t>(CPU_COUNT(&cores));
}

// Most of the time of pinning goes into the kernel's zeroing of pages, which threads can share.
void touch(char* memory, std::size_t bytes) {
  constexpr std::size_t least_share = 4 * huge_page;
  constexpr std::size_t most_threads = 12;
  std::atomic<std::size_t> next{0};
  const auto work = [&] {
    for (std::size_t start = 0; (start = next.fetch_add(huge_page)) < bytes;) {
      const std::size_t end = std::min(start + huge_page, bytes);
      for (; start < end; start += small_page) static_cast<volatile char*>(memory)[start] = 0;
    }
  };
  std::vector<std::jthread> others;
  try {
    const std::size_t threads = std::min({bytes / least_share, usable_cores(), most_threads});
    while (others.size() + 1 < threads) others.emplace_back(work);
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): fewer threads will do.
  }
  work();
}

bool all_devices_register() {
  for (int device = 0; device < device_count(); ++device) {
    if (!driver::registers_at_host_address(device_id{device})) return false;
  }
  return true;
}

class pinned_chunks final : public chunk_source {
 public:
  std::uintptr_t acquire(std::size_t bytes) override {
    // A primary context outlives the memory, which a user's own might not.
    chunk made{driver::primary_context(current_device()), nullptr};
    const driver::call_scope scope{made.context};
    void* pointer = registers_ ? try_to_register(made, bytes) : nullptr;
    if (pointer == nullptr) pointer = driver::allocate_host(bytes);
    const auto address = reinterpret_cast<std::uintptr_t>(pointer);
    const std::lock_guard lock{mutex_};
    chunks_.emplace(address, std::move(made));
    return address;
  }

  void release(std::uintptr_t address, std::size_t /*bytes*/) override {
    std::unique_lock lock{mutex_};
    // Taken out first: once the driver has it, another thread may be given the same address.
    auto leaving = chunks_.extract(address);
    lock.unlock();
    try {
      const driver::call_scope scope{leaving.mapped().context};
      void* const pointer = reinterpret_cast<void*>(address);
      leaving.mapped().mapping ? driver::unregister_host(pointer)
                               : driver::deallocate_host(pointer);
    } catch (...) {
      lock.lock();
      chunks_.insert(std::move(leaving));
      throw;
    }
  }

  [[nodiscard]] std::size_t granularity() const noexcept override { return small_page; }

  // Touching more than there is would have the kernel kill a process rather than refuse.
  [[nodiscard]] std::size_t available() const override {
    std::ifstream figures{"/proc/meminfo"};
    for (std::string word; figures >> word;) {
      std::size_t count = 0;
      if (word == "MemAvailable:" && figures >> count) return count * kib;
    }
    return unlimited;
  }

 private:
  struct chunk {
    CUcontext context;
    /// Null for the driver's own memory.
    std::unique_ptr<host_mapping> mapping;
  };

  // Null if the driver won't, as under some hypervisors.
  static void* try_to_register(chunk& made, std::size_t bytes) {
    auto mapping = std::make_unique<host_mapping>(bytes);
    touch(mapping->data(), bytes);
    try {
      driver::register_host(mapping->data(), bytes);
    } catch (const std::runtime_error&) {
      return nullptr;
    }
    made.mapping = std::move(mapping);
    return made.mapping->data();
  }

  const bool registers_ = all_devices_register();
  std::mutex mutex_;
  std::map<std::uintptr_t, chunk> chunks_;
};

}  // namespace

std::shared_ptr<chunk_source> make_pinned_chunks() { return std::make_shared<pinned_chunks>(); }

std::size_t host_bytes() {
  const long pages = sysconf(_SC_PHYS_PAGES);
  const long page_bytes = sysconf(_SC_PAGESIZE);
  const std::size_t physical =
      pages > 0 && page_bytes > 0 ? static_cast<std::size_t>(pages * page_bytes) : unlimited;
  // A container's limit. The file says "max" where there is none.
  std::size_t allowed = 0;
  return std::ifstream{"/sys/fs/cgroup/memory.max"} >> allowed ? std::min(allowed, physical)
                                                               : physical;
}

}  // namespace millpond
