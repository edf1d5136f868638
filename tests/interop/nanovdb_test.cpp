// No CCCL is on this file's include path. NanoVDB's packaged releases predate its resource traits,
// so the signatures that those ask for are restated here.

#include <gtest/gtest.h>

#include <concepts>
#include <cstddef>
#include <type_traits>

#include "interop/resources.hpp"

namespace millpond::test {
namespace {

template <class R>
concept nanovdb_resource = requires(R& resource, void* pointer, std::size_t size) {
  { resource.allocate(size, size) } -> std::same_as<void*>;
  resource.deallocate(pointer, size, size);
  requires R::DEFAULT_ALIGNMENT == 256;
};

template <class R>
concept nanovdb_async_resource = nanovdb_resource<R> &&
    requires(R& resource, void* pointer, std::size_t size, stream_handle stream) {
  { resource.allocate_async(size, size, stream) } -> std::same_as<void*>;
  resource.deallocate_async(pointer, size, size, stream);
};

template <class R, memory_access Access, ordering Ordering>
struct meets_nanovdb : std::true_type {
  static_assert(nanovdb_resource<R>);
  static_assert(nanovdb_async_resource<R> == (Ordering == ordering::stream));
  static_assert(R::HOST_ACCESSIBLE == (Access != memory_access::device));
};

static_assert(every_resource<meets_nanovdb>::value);

/// Like NanoVDB's own, it has no `==`.
template <class Tag>
struct bare_resource {
  counted_heap heap;

  void* allocate(std::size_t bytes, std::size_t) { return heap.take(bytes); }
  void deallocate(void* pointer, std::size_t, std::size_t) { heap.give(pointer); }
  void* allocate_async(std::size_t bytes, std::size_t, stream_handle stream) {
    return heap.take(bytes, stream);
  }
  void deallocate_async(void* pointer, std::size_t, std::size_t, stream_handle stream) {
    heap.give(pointer, stream);
  }
};

struct bare_pinned_resource : bare_resource<void> {
  static constexpr bool HOST_ACCESSIBLE = true;
};

static_assert(std::is_same_v<decltype(any_resource{bare_resource<void>{}}), any_resource<>>);
static_assert(std::is_same_v<decltype(any_resource{bare_pinned_resource{}}),
                             any_resource<memory_access::host_and_device>>);

TEST(nanovdb, its_spelling_reaches_the_pool) {
  device_pool pool;
  const stream queue;
  void* const block = pool.allocate_async(1000, device_pool::DEFAULT_ALIGNMENT, queue.get());
  EXPECT_EQ(pool.usage().live_bytes, 1000U);
  pool.deallocate_async(block, 1000, device_pool::DEFAULT_ALIGNMENT, queue.get());
  EXPECT_EQ(pool.usage().live_bytes, 0U);
}

TEST(nanovdb, a_resource_in_its_spelling_gets_the_stream) {
  const bare_resource<void> bare;
  const stream queue;
  any_resource held{bare};
  held.deallocate(queue, held.allocate(queue, 8), 8);
  EXPECT_EQ(bare.heap.counts().frees, 1);
  EXPECT_EQ(bare.heap.counts().last_stream, queue.get());
}

TEST(nanovdb, a_wrapper_of_ours_with_no_equality_equals_only_its_copies) {
  const bare_resource<any_resource<>> wrapper;
  const any_resource<> held = wrapper;
  EXPECT_TRUE(held == any_resource<>{held});
  EXPECT_FALSE(held == any_resource<>{wrapper});
}

}  // namespace
}  // namespace millpond::test
