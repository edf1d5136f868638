#pragma once

#include <string_view>
#include <vector>

#include <millpond/errors.hpp>

namespace millpond {

/// Holds back this thread's faults while it lives. Make one before taking a lock, so that the
/// user's handler runs after the lock is released.
class deferred_faults {
 public:
  deferred_faults() noexcept;
  deferred_faults(const deferred_faults&) = delete;
  deferred_faults& operator=(const deferred_faults&) = delete;
  ~deferred_faults();

 private:
  friend void report_fault(error_kind, const void*, std::string_view) noexcept;

  bool outermost_;
  std::vector<error_report> reports_;
};

/// Gives a fault to the error handler, at once or when the outermost `deferred_faults` ends.
void report_fault(error_kind kind, const void* pointer, std::string_view message) noexcept;

/// The same for the exception that is being handled.
void report_current_exception(const void* pointer = nullptr) noexcept;

}  // namespace millpond
