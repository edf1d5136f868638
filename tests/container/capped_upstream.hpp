#pragma once

#include <cstddef>
#include <memory>
#include <new>
#include <utility>

#include <millpond/any_resource.hpp>

namespace millpond::test {

/// A synchronous upstream that refuses to hold more than a cap. For one thread.
class capped_upstream : public synchronous_resource_base<capped_upstream> {
 public:
  struct figures {
    std::size_t held_bytes = 0;
    std::size_t grants = 0;
    /// Grants that followed a refusal and then a free.
    std::size_t retries = 0;
  };

  capped_upstream(any_resource<> source, std::size_t cap) : source_{std::move(source)}, cap_{cap} {}

  void* do_allocate_sync(std::size_t bytes, std::size_t alignment) {
    if (bytes > cap_ - state_->held_bytes) {
      state_->refused = true;
      throw std::bad_alloc{};
    }
    void* const block = source_.allocate_sync(bytes, alignment);
    state_->held_bytes += bytes;
    ++state_->grants;
    state_->refused = false;
    if (std::exchange(state_->freed_after_refusal, false)) ++state_->retries;
    return block;
  }
  void do_deallocate_sync(void* block, std::size_t bytes, std::size_t alignment) noexcept {
    state_->held_bytes -= bytes;
    state_->freed_after_refusal = state_->refused;
    source_.deallocate_sync(block, bytes, alignment);
  }

  [[nodiscard]] const figures& seen() const { return *state_; }

  friend bool operator==(const capped_upstream& a, const capped_upstream& b) noexcept {
    return a.state_ == b.state_;
  }

 private:
  struct state : figures {
    bool refused = false;
    bool freed_after_refusal = false;
  };

  any_resource<> source_;
  std::size_t cap_;
  std::shared_ptr<state> state_ = std::make_shared<state>();
};

}  // namespace millpond::test
