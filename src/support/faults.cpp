#include "support/faults.hpp"

#include <cstdio>
#include <memory>
#include <mutex>
#include <utility>

namespace millpond {
namespace {

struct handler_slot {
  std::mutex mutex;
  std::shared_ptr<const error_handler> handler;
};

// Never destroyed: a global's destructor may still free.
handler_slot& the_handler() {
  static auto* const slot = new handler_slot;
  return *slot;
}

void print(std::string_view message) noexcept {
  std::fprintf(stderr, "millpond: %.*s\n", static_cast<int>(message.size()), message.data());
}

}  // namespace

error_handler set_error_handler(error_handler handler) {
  std::shared_ptr<const error_handler> other;
  if (handler) other = std::make_shared<const error_handler>(std::move(handler));
  {
    const std::lock_guard lock{the_handler().mutex};
    the_handler().handler.swap(other);
  }
  return other ? *other : error_handler{};
}

void report_error(const error_report& report) noexcept {
  try {
    std::unique_lock lock{the_handler().mutex};
    const std::shared_ptr<const error_handler> handler = the_handler().handler;
    lock.unlock();
    handler ? (*handler)(report) : print(report.message);
  } catch (...) {  // NOLINT(bugprone-empty-catch): the caller can't throw, and has been heard.
  }
}

void report_fault(error_kind kind, const void* pointer, std::string_view message) noexcept {
  try {
    error_report report{kind, pointer, std::string{message}};
    deferred_faults* const holder = deferred_faults::holder();
    if (holder == nullptr) return report_error(report);
    holder->reports_.push_back(std::move(report));
  } catch (const std::bad_alloc&) {
    print(message);
  }
}

void report_current_exception(const void* pointer) noexcept {
  try {
    throw;
  } catch (const cuda_error& error) {
    report_fault(error_kind::driver_failure, pointer, error.what());
  } catch (const std::exception& error) {
    report_fault(error_kind::other_failure, pointer, error.what());
  } catch (...) {
    report_fault(error_kind::other_failure, pointer, "an exception of unknown type");
  }
}

}  // namespace millpond
