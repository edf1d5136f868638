#include "pool/model/world.hpp"

namespace millpond::test::model {
namespace {

device_pool bounded_pool(pool_backend backend, std::size_t capacity, dice& roll) {
  pool_options options;
  options.backend = backend;
  switch (roll.below(3)) {
    case 0: options.limit = capacity; break;
    case 1: options.headroom = device_bytes - capacity; break;
    default: leave_on_device(capacity);
  }
  return device_pool{device_id{0}, options};
}

}  // namespace

gate_keeper::gate_keeper()
    : watcher_{[this](const std::stop_token& stop) {
        while (!stop.stop_requested()) {
          if (sim::blocked_threads() != 0) open_all();
          std::this_thread::sleep_for(std::chrono::microseconds{200});
        }
      }} {}

void gate_keeper::close(CUstream stream) {
  const std::scoped_lock lock{mutex_};
  gates_.emplace_back(stream);
}

void gate_keeper::open_oldest() {
  const std::scoped_lock lock{mutex_};
  if (!gates_.empty()) gates_.pop_front();
}

void gate_keeper::open_all() {
  const std::scoped_lock lock{mutex_};
  gates_.clear();
}

world::world(const plan& chosen, dice& roll)
    : settings{chosen},
      capacity{roll.among({32 * mib, 128 * mib, 512 * mib, 2 * gib, 8 * gib})},
      pool{bounded_pool(chosen.backend, capacity, roll)} {}

}  // namespace millpond::test::model
