#pragma once

#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include <millpond/errors.hpp>

namespace millpond::test {

/// Is the library's error handler while it lives.
class report_log {
 public:
  report_log()
      : before_{set_error_handler([this](const error_report& report) {
          const std::scoped_lock lock{mutex_};
          reports_.push_back(report);
        })} {}
  report_log(const report_log&) = delete;
  report_log& operator=(const report_log&) = delete;
  ~report_log() { set_error_handler(std::move(before_)); }

  /// What was reported since the last call.
  std::vector<error_report> take() {
    const std::scoped_lock lock{mutex_};
    return std::exchange(reports_, {});
  }

  /// The same, one line each.
  std::string take_text() {
    std::string text;
    for (const error_report& report : take()) text += report.message + '\n';
    return text;
  }

 private:
  std::mutex mutex_;
  std::vector<error_report> reports_;
  error_handler before_;
};

}  // namespace millpond::test
