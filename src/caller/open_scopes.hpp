#pragma once

#include <atomic>
#include <cstdint>
#include <string>

#include "caller/label.hpp"
#include "caller/thread_slot.hpp"

namespace millpond::tracing {

/// While it lives, its name is in the Scope of the thread's events; without a thread, of
/// everyone's.
class scope_name {
 public:
  scope_name(std::string name, const thread_mark* thread);
  scope_name(const scope_name&) = delete;
  scope_name& operator=(const scope_name&) = delete;
  ~scope_name();

 private:
  friend class scope_cache;

  std::string name_;
  const thread_mark* thread_;
};

/// One thread's Scope, which it works out only after some scope has opened or ended.
class scope_cache {
 public:
  [[nodiscard]] const label* get() noexcept {
    if (seen_ != changes.load(std::memory_order_relaxed)) [[unlikely]] {
      refresh();
    }
    return path_;
  }

 private:
  friend class scope_name;

  void refresh() noexcept;

  static inline constinit std::atomic<std::uint64_t> changes{0};
  std::uint64_t seen_ = 0;
  const label* path_ = nullptr;
};

}  // namespace millpond::tracing
