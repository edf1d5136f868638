#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <memory>
#include <numeric>
#include <string>
#include <vector>

#include "pool/blocks.hpp"

namespace millpond::test {

/// A user's resource, which names no device and notes the context that is current at each call.
class noting_resource : public resource_base<noting_resource> {
 public:
  explicit noting_resource(const device_pool& pool) : pool_{pool} {}

  void* do_allocate(stream_ref stream, std::size_t bytes, std::size_t alignment) {
    contexts_->push_back(current_context());
    return pool_.allocate(stream, bytes, alignment);
  }
  void do_deallocate(stream_ref stream, void* pointer, std::size_t bytes,
                     std::size_t alignment) noexcept {
    contexts_->push_back(current_context());
    pool_.deallocate(stream, pointer, bytes, alignment);
  }

  [[nodiscard]] const std::vector<CUcontext>& contexts() const { return *contexts_; }

  friend bool operator==(const noting_resource& a, const noting_resource& b) noexcept {
    return a.contexts_ == b.contexts_;
  }

 private:
  device_pool pool_;
  std::shared_ptr<std::vector<CUcontext>> contexts_ = std::make_shared<std::vector<CUcontext>>();
};

inline std::vector<int> numbers(std::size_t count, int first = 0) {
  std::vector<int> values(count);
  std::iota(values.begin(), values.end(), first);
  return values;
}

struct simulated_devices_first {
  simulated_devices_first() { set_up_devices(); }
};

/// Work ends only when the host waits for it, and no context is current. A test also fails on a
/// violation, on a report that it didn't take, and on a block left in either pool.
struct container_test : testing::Test, simulated_devices_first {
  container_test() {
    sim::set_lag(until_awaited);
    set_error_handler([this](const error_report& report) { reports.push_back(report.message); });
  }
  ~container_test() override {
    sim::clear_faults();
    set_error_handler({});
    EXPECT_EQ(violation_text(), "");
    EXPECT_THAT(reports, testing::IsEmpty());
    EXPECT_EQ(pool.usage().live_blocks + far_pool.usage().live_blocks, 0U);
    EXPECT_EQ(current_context(), nullptr);
  }

  [[nodiscard]] buffer<int> holding(const std::vector<int>& values, stream_ref on) const {
    buffer<int> made{values.size(), on, device_of(on) == far ? far_pool : pool};
    made.copy_from(values.data(), values.size());
    return made;
  }

  static constexpr device_id home{0};
  static constexpr device_id far{1};

  device_pool pool{home};
  device_pool far_pool{far};
  stream first{home};
  stream second{home};
  stream far_stream{far};
  std::vector<std::string> reports;
};

}  // namespace millpond::test
