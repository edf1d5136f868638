#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <optional>
#include <thread>

#include "support/driver.hpp"
#include "support/simulation.hpp"

namespace millpond::test {

/// Keeps a stream busy on either driver. It lets go by itself after a while, so that a call which
/// waits for the stream fails its test instead of hanging it.
class hold {
 public:
  explicit hold(CUstream stream, std::chrono::milliseconds longest = patience / 4) {
    if (simulated()) {
      gate_.emplace(stream);
    } else {
      flag_ = new_flag();
      static const auto wait_value =
          reinterpret_cast<PFN_cuStreamWaitValue32_v11070>(find_entry_point("cuStreamWaitValue32"));
      check(wait_value(stream, as_address(flag_), 1, CU_STREAM_WAIT_VALUE_EQ));
    }
    timer_ = std::jthread{[this, longest](const std::stop_token& stop) {
      std::mutex mutex;
      std::unique_lock lock{mutex};
      std::condition_variable_any{}.wait_for(lock, stop, longest, [] { return false; });
      release();
    }};
  }

  void release() {
    if (gate_) {
      gate_->open();
    } else {
      std::atomic_ref{*flag_}.store(1);
    }
  }

 private:
  // Flags are never freed, as freeing pinned memory waits for the device.
  static std::uint32_t* new_flag() {
    static auto* next = [] {
      void* flags = nullptr;
      check(cu().mem_host_alloc(&flags, mib, CU_MEMHOSTALLOC_DEVICEMAP | CU_MEMHOSTALLOC_PORTABLE));
      return static_cast<std::uint32_t*>(flags);
    }();
    *next = 0;
    return next++;
  }

  std::optional<sim::gate> gate_;
  std::uint32_t* flag_ = nullptr;
  std::jthread timer_;
};

}  // namespace millpond::test
