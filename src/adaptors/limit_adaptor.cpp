#include <atomic>
#include <utility>

#include <millpond/limit_adaptor.hpp>

#include "support/bytes.hpp"

namespace millpond {
namespace {

class limiter final : public detail::limit_core {
 public:
  limiter(const detail::shared_resource& source, std::size_t most)
      : limit_core{source}, limit_{most} {}

  void* allocate(detail::route way, std::size_t bytes, std::size_t alignment) override {
    charge(bytes);
    void* pointer = nullptr;
    try {
      pointer = way.allocate(*upstream(), bytes, alignment);
    } catch (...) {
      refund(bytes);
      throw;
    }
    if (pointer == nullptr) refund(bytes);
    return pointer;
  }

  void deallocate(detail::route way, void* pointer, std::size_t bytes,
                  std::size_t alignment) noexcept override {
    way.deallocate(*upstream(), pointer, bytes, alignment);
    if (pointer != nullptr) refund(bytes);
  }

  [[nodiscard]] std::size_t limit() const noexcept override { return limit_; }
  [[nodiscard]] std::size_t live_bytes() const noexcept override { return live_; }

 private:
  // Compared before it is added, so that a request which is refused never crowds out another.
  void charge(std::size_t bytes) {
    for (std::size_t live = live_;;) {
      if (bytes > limit_ - live) refuse(bytes, live);
      if (live_.compare_exchange_weak(live, live + bytes)) return;
    }
  }

  // Stops at zero, so that a caller's double free can't wrap the count.
  void refund(std::size_t bytes) noexcept {
    for (std::size_t live = live_; !live_.compare_exchange_weak(live, surplus(live, bytes));) {
    }
  }

  [[noreturn]] void refuse(std::size_t bytes, std::size_t live) const {
    out_of_memory_figures figures;
    figures.requested_bytes = bytes;
    figures.device = upstream()->device();
    figures.limit = limit_;
    figures.live_bytes = live;
    throw out_of_memory{out_of_memory_reason::limit, std::move(figures)};
  }

  std::size_t limit_;
  std::atomic<std::size_t> live_{0};
};

}  // namespace

std::shared_ptr<detail::limit_core> detail::limit_core::make(const shared_resource& upstream,
                                                             std::size_t limit) {
  return std::make_shared<limiter>(upstream, limit);
}

}  // namespace millpond
