#include "conformance/subjects.hpp"

#include <millpond/millpond.hpp>

namespace millpond::test {

std::atomic<int> spill_count{0};

namespace {

using resource = any_resource<>;

constexpr device_id first{0};

device_pool pool(pool_backend backend, std::optional<std::size_t> limit = {}) {
  return device_pool{first, {.limit = limit, .headroom = {}, .backend = backend}};
}

/// An upstream that reports a free which doesn't match its allocation.
resource strict() { return tracking_adaptor{pool(pool_backend::automatic)}; }

bool spill_nothing(const failed_request& /*request*/) {
  ++spill_count;
  return false;
}

/// Its functions give blocks that lie `offset` bytes past an aligned address.
resource callbacks(std::size_t offset) {
  resource upstream = strict();
  const auto allocate = [=](stream_ref stream, std::size_t bytes) mutable -> void* {
    return static_cast<char*>(upstream.allocate(stream, bytes + offset)) + offset;
  };
  const auto deallocate = [=](stream_ref stream, void* pointer, std::size_t bytes) mutable {
    upstream.deallocate(stream, static_cast<char*>(pointer) - offset, bytes + offset);
  };
  return callback_resource{allocate, deallocate, first};
}

template <class Upstream>
resource every_adaptor(const Upstream& upstream) {
  const limit_adaptor limited{tracking_adaptor{prefetch_adaptor{upstream}}, subject_limit};
  return statistics_adaptor{out_of_memory_adaptor{limited, spill_nothing}};
}

}  // namespace

void PrintTo(const subject& value, std::ostream* out) { *out << value.name; }

#define MILLPOND_SUBJECT(label, ...) \
  .name = #label, .make = []() -> resource { return __VA_ARGS__; }

std::vector<subject> subjects() {
  return {
      {MILLPOND_SUBJECT(device_pool, pool(pool_backend::automatic))},
      {MILLPOND_SUBJECT(device_pool_with_limit, pool(pool_backend::automatic, subject_limit)),
       .limited = true},
      {MILLPOND_SUBJECT(chunk_pool_with_limit, pool(pool_backend::chunks, subject_limit)),
       .limited = true},
      {MILLPOND_SUBJECT(default_resource, default_resource{})},
      {MILLPOND_SUBJECT(cuda_resource, cuda_resource{first})},
      {MILLPOND_SUBJECT(async_resource, async_resource{first})},
      {MILLPOND_SUBJECT(borrowed_async_resource, async_resource::borrow(first))},
      {MILLPOND_SUBJECT(managed_resource, managed_resource{first}), .host_accessible = true},
      {MILLPOND_SUBJECT(callback_resource, callbacks(0))},
      {MILLPOND_SUBJECT(misaligned_callback_resource, callbacks(16))},
      {MILLPOND_SUBJECT(pinned_resource, pinned_resource{}), .host_accessible = true,
       .frees_in_capture = false},
      {MILLPOND_SUBJECT(pinned_pool, pinned_pool{}), .host_accessible = true},
      {MILLPOND_SUBJECT(pinned_pool_with_limit, pinned_pool{pinned_pool_options{subject_limit}}),
       .host_accessible = true, .limited = true},
      {MILLPOND_SUBJECT(caching_pool_over_async, caching_pool{async_resource{first}})},
      {MILLPOND_SUBJECT(caching_pool_over_pinned, caching_pool{pinned_resource{}}),
       .host_accessible = true},
      {MILLPOND_SUBJECT(caching_pool_over_limit,
                        caching_pool{limit_adaptor{cuda_resource{first}, subject_limit}}),
       .limited = true},
      {MILLPOND_SUBJECT(caching_pool_over_device_pool, caching_pool{strict()})},
      {MILLPOND_SUBJECT(statistics_adaptor, statistics_adaptor{strict()})},
      {MILLPOND_SUBJECT(limit_adaptor, limit_adaptor{strict(), subject_limit}), .limited = true},
      {MILLPOND_SUBJECT(recording_adaptor, recording_adaptor{strict(), "/dev/null"})},
      {MILLPOND_SUBJECT(tracking_adaptor, tracking_adaptor{strict()})},
      {MILLPOND_SUBJECT(out_of_memory_adaptor, out_of_memory_adaptor{strict(), spill_nothing})},
      {MILLPOND_SUBJECT(prefetch_adaptor, prefetch_adaptor{managed_resource{first}}),
       .host_accessible = true},
      {MILLPOND_SUBJECT(every_adaptor_over_device_pool, every_adaptor(strict())), .limited = true},
      {MILLPOND_SUBJECT(every_adaptor_over_pinned_pool, every_adaptor(pinned_pool{})),
       .host_accessible = true, .limited = true},
  };
}

}  // namespace millpond::test
