#pragma once

#include <string_view>
#include <vector>

#include <millpond/errors.hpp>

namespace millpond {

/// Holds back this thread's faults while it lives. Make one before taking a lock, so that the
/// user's handler runs after the lock is released.
class deferred_faults {
 public:
  deferred_faults() noexcept : holder_{holder()} {
    if (holder_ == nullptr) holder_ = this;
  }
  deferred_faults(const deferred_faults&) = delete;
  deferred_faults& operator=(const deferred_faults&) = delete;
  ~deferred_faults() {
    if (holder_ != this) return;
    holder_ = nullptr;
    for (const error_report& report : reports_) report_error(report);
  }

 private:
  friend void report_fault(error_kind, const void*, std::string_view) noexcept;

  /// The thread's outermost one. A plain pointer, so that it still works while the thread's other
  /// locals are destroyed.
  static deferred_faults*& holder() noexcept {
    static constinit thread_local deferred_faults* outermost = nullptr;
    return outermost;
  }

  deferred_faults*& holder_;
  std::vector<error_report> reports_;
};

/// Gives a fault to the error handler, at once or when the outermost `deferred_faults` ends.
void report_fault(error_kind kind, const void* pointer, std::string_view message) noexcept;

/// The same for the exception that is being handled.
void report_current_exception(const void* pointer = nullptr) noexcept;

}  // namespace millpond
