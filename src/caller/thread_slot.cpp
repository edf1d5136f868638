#include "caller/thread_slot.hpp"

#include <pthread.h>

#include <array>
#include <atomic>
#include <optional>

namespace millpond {
namespace {

// A slot's thread and its marks.
constinit std::array<std::atomic<unsigned>, slot_count> holders{};
constinit std::atomic<std::size_t> used{0};

// Unlike a `std::thread::id`, never reused.
std::uint64_t thread_serial() noexcept {
  static constinit std::atomic<std::uint64_t> last{0};
  static constinit thread_local std::uint64_t serial = 0;
  if (serial == 0) serial = ++last;
  return serial;
}

// A key's destructor runs after those of the thread's C++ objects, which may still free.
std::optional<pthread_key_t> make_exit_key() noexcept {
  const auto give_back = [](void* holder) {
    detail::slot_of_thread = no_slot;
    --*static_cast<std::atomic<unsigned>*>(holder);
  };
  pthread_key_t key{};
  if (pthread_key_create(&key, give_back) != 0) return std::nullopt;
  return key;
}

std::size_t take_free_slot() noexcept {
  static const std::optional<pthread_key_t> exit_key = make_exit_key();
  for (std::size_t slot = 0; exit_key && slot < slot_count; ++slot) {
    if (unsigned none = 0; !holders[slot].compare_exchange_strong(none, 1)) continue;
    if (pthread_setspecific(*exit_key, &holders[slot]) != 0) {
      --holders[slot];
      break;
    }
    for (std::size_t seen = used; seen <= slot && !used.compare_exchange_weak(seen, slot + 1);) {
    }
    return slot;
  }
  return no_slot;
}

}  // namespace

std::size_t detail::claim_slot() noexcept { return slot_of_thread = take_free_slot(); }

std::size_t slots_used() noexcept { return used; }

thread_mark::thread_mark() noexcept : slot_{own_slot()}, serial_{thread_serial()} {
  if (slot_ != no_slot) ++holders[slot_];
}

thread_mark::~thread_mark() {
  if (slot_ != no_slot) --holders[slot_];
}

bool thread_mark::is_this_thread() const noexcept { return serial_ == thread_serial(); }

}  // namespace millpond
