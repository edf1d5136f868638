#pragma once

#include <atomic>
#include <chrono>
#include <thread>

namespace millpond {

/// One round of waiting. It soon sleeps, since the other thread may be in a slow driver call, or
/// have lost its core.
inline void back_off(unsigned round) noexcept {
  constexpr unsigned spins = 256;
  constexpr unsigned yields = 64;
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

/// A lock that costs one atomic instruction where a mutex costs two.
class spin_lock {
 public:
  [[nodiscard]] bool try_lock() noexcept {
    return !held_.exchange(true, std::memory_order_acquire);
  }

  [[gnu::always_inline]] void lock() noexcept {
    if (!try_lock()) [[unlikely]] {
      wait();
    }
  }

  void unlock() noexcept { held_.store(false, std::memory_order_release); }

 private:
  [[gnu::noinline]] void wait() noexcept {
    for (unsigned round = 0; held_.load(std::memory_order_relaxed) || !try_lock(); ++round) {
      back_off(round);
    }
  }

  std::atomic<bool> held_{false};
};

}  // namespace millpond
