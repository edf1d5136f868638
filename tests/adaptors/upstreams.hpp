#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <ostream>
#include <thread>
#include <vector>

#include "pool/fixture.hpp"

namespace millpond {

inline void PrintTo(const counter& figures, std::ostream* out) {
  *out << "{value " << figures.value << ", peak " << figures.peak << ", total " << figures.total
       << '}';
}

}  // namespace millpond

namespace millpond::test {

inline const stream_ref some_stream = stream_ref::legacy();

struct upstream_call {
  /// Empty for the synchronous pair.
  std::optional<stream_ref> stream;
  std::size_t bytes = 0;
  std::size_t alignment = 0;
  /// Null for an allocation.
  void* freed = nullptr;

  friend bool operator==(const upstream_call&, const upstream_call&) = default;
};

/// Hands out addresses with no memory behind them, and needs no driver.
class fake_upstream : public resource_base<fake_upstream> {
 public:
  struct state {
    /// Runs in every call. In an allocation it may throw.
    std::function<void(const upstream_call&)> hook;
    /// The distance between blocks. With 0, all have one address.
    std::uintptr_t step = 2 * mib;
    std::atomic<std::uintptr_t> next{gib};
  };

  state* operator->() const noexcept { return state_.get(); }
  [[nodiscard]] std::weak_ptr<state> watch() const noexcept { return state_; }

  /// Appends every call to `calls`.
  void log_to(std::vector<upstream_call>& calls) const {
    state_->hook = [&calls](const upstream_call& call) { calls.push_back(call); };
  }

  friend bool operator==(const fake_upstream& a, const fake_upstream& b) noexcept {
    return a.state_ == b.state_;
  }

 private:
  friend class millpond::resource_access;

  void* do_allocate(std::optional<stream_ref> stream, std::size_t bytes, std::size_t alignment) {
    if (state_->hook) state_->hook({stream, bytes, alignment});
    // Relaxed, so that it orders nothing for the adaptor above.
    return bytes == 0 ? nullptr
                      : as_pointer(state_->next.fetch_add(state_->step, std::memory_order_relaxed));
  }
  void do_deallocate(std::optional<stream_ref> stream, void* pointer, std::size_t bytes,
                     std::size_t alignment) noexcept {
    if (state_->hook) state_->hook({stream, bytes, alignment, pointer});
  }
  void* do_allocate_sync(std::size_t bytes, std::size_t alignment) {
    return do_allocate(std::nullopt, bytes, alignment);
  }
  void do_deallocate_sync(void* pointer, std::size_t bytes, std::size_t alignment) noexcept {
    do_deallocate(std::nullopt, pointer, bytes, alignment);
  }

  std::shared_ptr<state> state_ = std::make_shared<state>();
};

/// A level that threads raise and lower, and the highest that it reached.
class high_water {
 public:
  void change(std::int64_t by) noexcept {
    const std::int64_t now = level_ += by;
    for (std::int64_t seen = peak_; seen < now && !peak_.compare_exchange_weak(seen, now);) {
    }
  }
  /// Follows the bytes that `upstream` has out.
  void follow(const fake_upstream& upstream) {
    upstream->hook = [this](const upstream_call& call) {
      change(static_cast<std::int64_t>(call.bytes) * (call.freed != nullptr ? -1 : 1));
    };
  }
  [[nodiscard]] std::int64_t peak() const noexcept { return peak_; }

 private:
  std::atomic<std::int64_t> level_{0};
  std::atomic<std::int64_t> peak_{0};
};

template <class Resource>
void take_and_free(Resource&& resource, std::size_t bytes, stream_ref stream = some_stream) {
  resource.deallocate(stream, resource.allocate(stream, bytes), bytes);
}

inline void on_threads(unsigned count, const std::function<void(unsigned)>& body) {
  std::vector<std::jthread> threads;
  threads.reserve(count);
  for (unsigned index = 0; index < count; ++index) threads.emplace_back(body, index);
}

}  // namespace millpond::test
