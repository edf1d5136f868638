#pragma once

// Tools that make races certain on the simulator.

#include <atomic>
#include <chrono>
#include <future>
#include <memory>
#include <string>
#include <string_view>
#include <thread>

#include <millpond_simulator/control.hpp>

namespace millpond::test {

namespace sim = millpond::simulator;

/// A lag so long that work ends only when the host waits for it.
inline constexpr std::uint64_t until_awaited = std::uint64_t{1} << 60;

/// How long a test waits for something that should happen at once.
inline constexpr std::chrono::seconds patience{20};

/// Polls until `condition` holds; false if it never did.
template <class Condition>
bool eventually(Condition condition) {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(std::chrono::microseconds{200});
  }
  return true;
}

/// One line for each violation; empty if there is none.
inline std::string violation_text() {
  std::string text;
  for (const sim::violation& found : sim::violations()) text += found.message + '\n';
  return text;
}

/// A gate that also opens as soon as any thread blocks, for calls that are free to wait or not.
class yielding_gate {
 public:
  explicit yielding_gate(sim::stream_name stream)
      : gate_{stream}, watcher_{[this](const std::stop_token& stop) { watch(stop); }} {}

  /// If the watcher has opened it, that thread may still be releasing a graph's user objects.
  void open() {
    watcher_ = {};
    gate_.open();
  }
  [[nodiscard]] bool host_waited() const { return host_waited_; }

 private:
  void watch(const std::stop_token& stop) {
    while (sim::blocked_threads() == 0) {
      if (stop.stop_requested()) return;
      std::this_thread::sleep_for(std::chrono::microseconds{500});
    }
    host_waited_ = true;
    gate_.open();
  }

  sim::gate gate_;
  std::atomic<bool> host_waited_{false};
  std::jthread watcher_;
};

/// Holds the next thread that makes the driver call, before the call has any effect.
class paused_call {
 public:
  explicit paused_call(std::string_view name) {
    sim::set_hook([name, taken = taken_, resumed = resume_.get_future().share()](auto call) {
      if (call == name && !taken->exchange(true)) resumed.wait();
      return 0;
    });
  }
  paused_call(const paused_call&) = delete;
  paused_call& operator=(const paused_call&) = delete;
  ~paused_call() { resume(); }

  [[nodiscard]] bool reached() const { return *taken_; }

  void resume() {
    sim::set_hook({});
    // A broken promise wakes its waiters too, and this may happen twice.
    resume_ = {};
  }

 private:
  std::shared_ptr<std::atomic<bool>> taken_ = std::make_shared<std::atomic<bool>>(false);
  std::promise<void> resume_;
};

}  // namespace millpond::test
