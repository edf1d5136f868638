#include <stdexcept>

#include <millpond/out_of_memory_adaptor.hpp>

namespace millpond {
namespace {

/// Says, while it lives, that this thread is inside an adaptor's callback.
class running_callback {
 public:
  explicit running_callback(const void* adaptor) noexcept
      : adaptor_{adaptor}, outer_{std::exchange(innermost(), this)} {}
  running_callback(const running_callback&) = delete;
  running_callback& operator=(const running_callback&) = delete;
  ~running_callback() { innermost() = outer_; }

  static bool of(const void* adaptor) noexcept {
    const running_callback* each = innermost();
    while (each != nullptr && each->adaptor_ != adaptor) each = each->outer_;
    return each != nullptr;
  }

 private:
  static const running_callback*& innermost() noexcept {
    static constinit thread_local const running_callback* value = nullptr;
    return value;
  }

  const void* adaptor_;
  const running_callback* outer_;
};

class retrier final : public detail::adaptor_core {
 public:
  retrier(const detail::shared_resource& source, out_of_memory_callback callback)
      : adaptor_core{source}, callback_{std::move(callback)} {}

  void* allocate(detail::route way, std::size_t bytes, std::size_t alignment) override {
    for (std::size_t failures = 1;; ++failures) {
      try {
        return way.allocate(*upstream(), bytes, alignment);
      } catch (const std::bad_alloc& error) {
        if (running_callback::of(this)) throw;
        const running_callback running{this};
        if (!callback_({bytes, alignment, way.stream(), failures, error})) throw;
      }
    }
  }

  void deallocate(detail::route way, void* pointer, std::size_t bytes,
                  std::size_t alignment) noexcept override {
    way.deallocate(*upstream(), pointer, bytes, alignment);
  }

 private:
  out_of_memory_callback callback_;
};

}  // namespace

std::shared_ptr<detail::adaptor_core> detail::make_retrier(const shared_resource& upstream,
                                                           out_of_memory_callback callback) {
  if (!callback) throw std::invalid_argument{"the out-of-memory callback is empty"};
  return std::make_shared<retrier>(upstream, std::move(callback));
}

}  // namespace millpond
