#pragma once

#include <atomic>
#include <chrono>
#include <thread>

namespace millpond {

/// A lock that costs one atomic instruction where a mutex costs two. A waiter soon sleeps, since
/// the holder may be in a slow driver call.
class spin_lock {
 public:
  [[nodiscard]] bool try_lock() noexcept {
    return !held_.exchange(true, std::memory_order_acquire);
  }

  void lock() noexcept {
    if (!try_lock()) [[unlikely]] {
      wait();
    }
  }

  void unlock() noexcept { held_.store(false, std::memory_order_release); }

 private:
  [[gnu::noinline]] void wait() noexcept {
    constexpr unsigned spins = 256;
    constexpr unsigned yields = 64;
    for (unsigned round = 0; held_.load(std::memory_order_relaxed) || !try_lock(); ++round) {
      if (round < spins) {
#if defined(__x86_64__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        asm volatile("yield");
#endif
      } else if (round < spins + yields) {
        std::this_thread::yield();
      } else {
        std::this_thread::sleep_for(std::chrono::microseconds{50});
      }
    }
  }

  std::atomic<bool> held_{false};
};

}  // namespace millpond
