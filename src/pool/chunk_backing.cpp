#include "pool/chunk_backing.hpp"

#include <algorithm>
#include <chrono>
#include <thread>

#include "driver/device.hpp"
#include "driver/memory.hpp"
#include "driver/scopes.hpp"

namespace millpond {
namespace {

constexpr std::size_t usual_chunk = 2 * mib;

class device_chunks final : public chunk_source {
 public:
  explicit device_chunks(device_id device) : device_{device} {}

  std::uintptr_t acquire(std::size_t bytes) override {
    const driver::call_scope scope{driver::primary_context(device_)};
    return driver::allocate(bytes);
  }
  void release(std::uintptr_t address, std::size_t /*bytes*/) override {
    const driver::call_scope scope{driver::primary_context(device_)};
    driver::deallocate(address);
  }
  // The driver rounds to this itself, so a finer count would be less than what is really held.
  [[nodiscard]] std::size_t granularity() const noexcept override { return usual_chunk; }
  [[nodiscard]] std::size_t available() const override { return driver::free_bytes(device_); }
  void enable_peer_access(device_id peer) override { driver::share_allocations(device_, peer); }

 private:
  device_id device_;
};

}  // namespace

/// Marks a call as being inside the source, with `promised` bytes on their way.
class chunk_backing::errand {
 public:
  errand(chunk_backing& chunks, std::size_t promised)
      : chunks_{chunks}, promised_{promised}, number_{++chunks.errands_} {
    chunks_.away_.push_back(number_);
    chunks_.footprint_.promise(promised_);
  }
  errand(const errand&) = delete;
  errand& operator=(const errand&) = delete;
  ~errand() {
    chunks_.footprint_.settle_promise(promised_);
    std::erase(chunks_.away_, number_);
  }

 private:
  chunk_backing& chunks_;
  std::size_t promised_;
  std::uint64_t number_;
};

std::optional<extent> chunk_backing::grow(const need& wanted, std::size_t budget,
                                          const range_filter& /*usable*/, shortage& why,
                                          pool_lock& lock) {
  if (wanted.bytes > budget) return std::nullopt;
  const zone where = wanted.where();
  // Chunks that hold several blocks cost fewer calls, and their holes can merge.
  const std::size_t shared = std::min({footprint_.held(where) / 16, 64 * mib, budget});
  const std::size_t blocks = std::max<std::size_t>(shared / wanted.padded_bytes(), 1);
  const std::size_t preferred = round_up(blocks * wanted.padded_bytes(), usual_chunk);
  const auto chunk = acquire(where, wanted.padded_bytes(), preferred, why, lock);
  return chunk ? wanted.place_in(*chunk) : std::nullopt;
}

bool chunk_backing::add(std::size_t bytes, shortage& why, pool_lock& lock) {
  return acquire(zone::large, bytes, bytes, why, lock).has_value();
}

std::optional<extent> chunk_backing::acquire(zone where, std::size_t least, std::size_t preferred,
                                             shortage& why, pool_lock& lock) {
  least = round_up(least, source_->granularity());
  for (std::size_t bytes = round_up(preferred, source_->granularity());; bytes = least) {
    const std::size_t room = footprint_.room(least, source_->available(), why);
    if (least > room) return std::nullopt;
    if (bytes > room) bytes = least;
    try {
      const errand away{*this, bytes};
      const std::uintptr_t address = lock.without([&] { return source_->acquire(bytes); });
      const range_id chunk = ranges_.add_region(address, bytes, where, owner_id::clean);
      footprint_.add_page(where, bytes);
      ++changes_;
      return extent{chunk, address, bytes};
    } catch (const driver::refusal& refusal) {
      why = footprint_.refused(refusal.what());
      if (bytes == least) return std::nullopt;
    }
  }
}

void chunk_backing::release(std::size_t keep, pool_lock& lock) {
  // All are taken out first, since the heap can change whenever the lock is released.
  std::vector<range_id> leaving;
  const std::vector<extent> idle = idle_chunks();
  leaving.reserve(idle.size());
  ranges_.prepare(idle.size());
  const errand away{*this, 0};
  std::size_t held = footprint_.held();
  for (const extent& chunk : idle) {
    if (held <= keep) break;
    leaving.push_back(ranges_.take(chunk, ranges_[chunk.first].home));
    held -= chunk.bytes;
  }
  try {
    for (; !leaving.empty(); leaving.pop_back()) {
      const range chunk = ranges_[leaving.back()];
      lock.without([&] { source_->release(chunk.address, chunk.bytes); });
      ranges_.remove_region(leaving.back());
      footprint_.remove_page(chunk.home, chunk.bytes);
      ++changes_;
    }
  } catch (...) {
    for (const range_id chunk : leaving) ranges_.give(chunk, owner_id::clean);
    throw;
  }
}

bool chunk_backing::await_others(pool_lock& lock) {
  using namespace std::chrono_literals;
  // A user's upstream may be waiting for this thread, or be what called the pool.
  const auto deadline = std::chrono::steady_clock::now() + 2s;
  const std::uint64_t last_errand = errands_;
  const std::uint64_t changes_before = changes_;
  while (changes_ == changes_before && !away_.empty() && away_.back() > given_up_on_ &&
         *std::ranges::upper_bound(away_, given_up_on_) <= last_errand) {
    if (std::chrono::steady_clock::now() >= deadline) {
      given_up_on_ = last_errand;
      break;
    }
    lock.without([] { std::this_thread::sleep_for(100us); });
  }
  return changes_ != changes_before;
}

std::vector<extent> chunk_backing::idle_chunks() const {
  std::vector<extent> idle =
      ranges_.runs(0, [](const range& each) { return each.owner == owner_id::clean; });
  std::erase_if(idle, [&](const extent& run) {
    bool reaches_the_end = false;
    ranges_.for_each_in(run,
                        [&](const range& each) { reaches_the_end = each.after == range_id::none; });
    return !reaches_the_end || ranges_[run.first].before != range_id::none;
  });
  return idle;
}

std::shared_ptr<chunk_source> make_device_chunks(device_id device) {
  return std::make_shared<device_chunks>(device);
}

}  // namespace millpond
