#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <new>
#include <string>

#include <millpond/any_resource.hpp>
#include <millpond/cuda_resource.hpp>

namespace millpond::test {

/// A user's resource with only the synchronous pair. It refuses what would take it past its cap.
class capped_upstream : public synchronous_resource_base<capped_upstream> {
 public:
  struct books {
    /// These run at the start of a call, under no lock.
    std::function<void()> on_allocate = [] {};
    std::function<void()> on_deallocate = [] {};

    std::mutex mutex;
    std::map<void*, std::size_t> chunks;
    std::size_t held_bytes = 0;
    /// A letter for each call: `a` allocated, `r` refused, `f` freed, `?` freed what it never gave.
    std::string calls;
  };

  explicit capped_upstream(std::size_t cap, device_id device = device_id{0})
      : cap_{cap}, source_{device} {}

  books* operator->() const noexcept { return books_.get(); }

  friend bool operator==(const capped_upstream& a, const capped_upstream& b) noexcept {
    return a.books_ == b.books_;
  }

 private:
  friend class millpond::resource_access;

  void* do_allocate_sync(std::size_t bytes, std::size_t alignment) {
    books_->on_allocate();
    const std::scoped_lock lock{books_->mutex};
    const bool fits = bytes <= cap_ - books_->held_bytes;
    books_->calls += fits ? 'a' : 'r';
    if (!fits) throw std::bad_alloc{};
    void* const chunk = source_.allocate_sync(bytes, alignment);
    books_->held_bytes += books_->chunks[chunk] = bytes;
    return chunk;
  }

  void do_deallocate_sync(void* chunk, std::size_t bytes, std::size_t alignment) noexcept {
    books_->on_deallocate();
    const std::scoped_lock lock{books_->mutex};
    const auto given = books_->chunks.extract(chunk);
    books_->calls += given && given.mapped() == bytes ? 'f' : '?';
    books_->held_bytes -= bytes;
    source_.deallocate_sync(chunk, bytes, alignment);
  }

  std::size_t cap_;
  cuda_resource source_;
  std::shared_ptr<books> books_ = std::make_shared<books>();
};

}  // namespace millpond::test
