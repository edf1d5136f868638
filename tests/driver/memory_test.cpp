// What the library relies on for copies, pinned and managed memory and the driver's pools.

#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstring>
#include <memory>
#include <string>

#include "driver/fixture.hpp"
#include "driver/hold.hpp"

namespace millpond::test {
namespace {

constexpr unsigned everywhere = CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP;
constexpr std::chrono::milliseconds a_while{100};

using pinned_bytes = std::unique_ptr<char, destroy_with<&driver_calls::mem_free_host>>;

pinned_bytes pin(std::size_t bytes) {
  void* pointer = nullptr;
  check(cu().mem_host_alloc(&pointer, bytes, everywhere));
  return pinned_bytes{static_cast<char*>(pointer)};
}

std::shared_ptr<char> map_pageable(std::size_t bytes) {
  void* const start =
      mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) throw std::bad_alloc{};
  return {static_cast<char*>(start), [bytes](char* gone) { munmap(gone, bytes); }};
}

CUresult copy(const void* target, const void* source, std::size_t bytes, CUstream stream) {
  return cu().memcpy_async(as_address(target), as_address(source), bytes, stream);
}

/// A copy to pageable memory has ended when it returns.
std::string text_at(const void* source, std::size_t bytes, CUstream stream) {
  std::string text(bytes, '?');
  check(copy(text.data(), source, bytes, stream));
  return text;
}

unsigned attribute_of(const void* pointer, CUpointer_attribute attribute) {
  unsigned value = 0;
  void* answer = &value;
  check(cu().pointer_get_attributes(1, &attribute, &answer, as_address(pointer)));
  return value;
}

TEST_F(MILLPOND_SUITE, bytes_written_at_one_address_of_a_page_are_read_at_the_other) {
  const CUdeviceptr alias = page().map_alias();
  std::string source = "abc";
  check(cu().memset_async(page().address(), '.', 8, stream()));
  check(copy(page().data() + 2, source.data(), 3, stream()));
  source = "xyz";
  check(cu().memset_async(alias + 3, '-', 1, stream()));
  EXPECT_EQ(text_at(as_pointer(alias), 8, stream()), "..a-c...");
}

TEST_F(MILLPOND_SUITE, a_memset_of_pairs_puts_the_low_byte_at_even_addresses) {
  check(cu().memset_async(page().address(), '.', 10, stream()));
  check(cu().memset_pairs_async(page().address() + 2, 'b' << 8 | 'a', 3, stream()));
  EXPECT_EQ(text_at(page().data() + 3, 7, stream()), "babab..");
}

TEST_F(MILLPOND_SUITE, a_copy_reads_pinned_memory_only_when_its_turn_comes) {
  const pinned_bytes source = pin(mib);
  hold busy{stream()};
  std::memset(source.get(), 'a', mib);
  check(copy(page().data(), source.get(), mib, stream()));
  std::memset(source.get(), 'b', mib);
  busy.release();
  EXPECT_EQ(text_at(page().data(), 2, stream()), "bb");
}

TEST_F(MILLPOND_SUITE, each_launch_of_a_graph_copies_afresh) {
  const pinned_bytes source = pin(mib);
  capture active{stream()};
  check(cu().memset_async(page().address(), '.', 4, stream()));
  check(copy(page().data() + 1, source.get(), 2, stream()));
  const owned_executable graph = instantiate(active.end());
  for (const char value : {'a', 'b'}) {
    std::memset(source.get(), value, 2);
    check(cu().graph_launch(graph.get(), stream()));
    EXPECT_EQ(text_at(page().data(), 4, stream()), (std::string{'.', value, value, '.'}));
  }
}

TEST_F(MILLPOND_SUITE, freeing_pinned_or_managed_memory_waits_for_the_device) {
  pinned_bytes pinned = pin(4 * mib);
  CUdeviceptr managed = 0;
  check(cu().mem_alloc_managed(&managed, 4 * mib, CU_MEM_ATTACH_GLOBAL));
  const action free_pinned = [&] { return cu().mem_free_host(pinned.release()); };
  const action free_managed = [&] { return cu().mem_free(managed); };
  // The driver may cut both from one larger block, which then stays.
  const pinned_bytes neighbour = pin(1);
  const action free_a_byte = [] { return cu().mem_free_host(pin(1).release()); };
  for (const action& release : {free_pinned, free_managed, free_a_byte, free_a_byte}) {
    const hold busy{stream(), a_while};
    check(work(stream()));
    check(release());
    EXPECT_EQ(cu().stream_query(stream()), CUDA_SUCCESS);
  }
}

TEST_F(MILLPOND_SUITE, a_copy_must_lie_within_one_registration) {
  const std::shared_ptr<char> memory = map_pageable(4 * mib);
  char* const middle = memory.get() + 2 * mib;
  for (char* const half : {memory.get(), middle}) {
    check(cu().mem_host_register(half, 2 * mib, everywhere));
  }
  EXPECT_EQ(cu().mem_host_register(middle, 2 * mib, everywhere),
            CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
  CUdeviceptr on_device = 0;
  check(cu().pointer_get_attribute(&on_device, CU_POINTER_ATTRIBUTE_DEVICE_POINTER,
                                   as_address(middle)));
  EXPECT_EQ(on_device, as_address(middle));
  EXPECT_EQ(copy(page().data(), middle, 2 * mib, stream()), CUDA_SUCCESS);
  EXPECT_EQ(copy(page().data(), middle - mib, 2 * mib, stream()), CUDA_ERROR_INVALID_VALUE);
  synchronize();
  for (char* const half : {memory.get(), middle}) check(cu().mem_host_unregister(half));
}

TEST_F(MILLPOND_SUITE, a_pointer_tells_its_kind) {
  const pinned_bytes pinned = pin(kib);
  CUdeviceptr managed = 0;
  check(cu().mem_alloc_managed(&managed, mib, CU_MEM_ATTACH_GLOBAL));
  EXPECT_EQ(attribute_of(pinned.get(), CU_POINTER_ATTRIBUTE_MEMORY_TYPE), CU_MEMORYTYPE_HOST);
  EXPECT_EQ(attribute_of(page().data(), CU_POINTER_ATTRIBUTE_MEMORY_TYPE), CU_MEMORYTYPE_DEVICE);
  EXPECT_EQ(attribute_of(as_pointer(managed + 1), CU_POINTER_ATTRIBUTE_IS_MANAGED), 1U);
  EXPECT_EQ(attribute_of(page().data(), CU_POINTER_ATTRIBUTE_IS_MANAGED), 0U);
  EXPECT_EQ(attribute_of(&managed, CU_POINTER_ATTRIBUTE_IS_MANAGED), 0U);
  EXPECT_EQ(cu().mem_prefetch_async(managed, mib, 0, stream()), CUDA_SUCCESS);
  check(cu().mem_free(managed));
}

TEST_F(MILLPOND_SUITE, host_memory_comes_and_goes_in_relaxed_mode_during_a_capture) {
  const action allocate = [] { return cu().mem_free_host(pin(4 * mib).release()); };
  const action enrol = [] {
    const std::shared_ptr<char> memory = map_pageable(2 * mib);
    check(cu().mem_host_register(memory.get(), 2 * mib, everywhere));
    return cu().mem_host_unregister(memory.get());
  };
  const action manage = [&] {
    CUdeviceptr address = 0;
    check(cu().mem_alloc_managed(&address, 4 * mib, CU_MEM_ATTACH_GLOBAL));
    check(cu().mem_prefetch_async(address, 4 * mib, 0, other()));
    return cu().mem_free(address);
  };
  for (const action& body : {allocate, enrol, manage}) {
    EXPECT_EQ(during_capture(in_mode(relaxed, body)), harmless);
    EXPECT_EQ(during_capture(on_other_thread(in_mode(relaxed, body))), harmless);
  }
}

TEST_F(MILLPOND_SUITE, a_driver_pool_comes_and_goes_in_relaxed_mode_during_a_capture) {
  const action use = in_mode(relaxed, [&] {
    owned_pool pool = make_driver_pool();
    CUdeviceptr address = 0;
    check(cu().mem_alloc_from_pool_async(&address, mib, pool.get(), other()));
    check(cu().mem_free_async(address, other()));
    check(cu().mem_pool_trim_to(pool.get(), 0));
    return cu().mem_pool_destroy(pool.release());
  });
  EXPECT_EQ(during_capture(use), harmless);
  EXPECT_EQ(during_capture(on_other_thread(use)), harmless);
}

TEST_F(MILLPOND_SUITE, a_capture_frees_only_the_pool_blocks_of_captures) {
  const owned_pool pool = make_driver_pool();
  CUdeviceptr address = 0;
  const action allocate = [&] {
    return cu().mem_alloc_from_pool_async(&address, mib, pool.get(), stream());
  };
  const action release = [&] { return cu().mem_free_async(address, stream()); };
  EXPECT_EQ(
      during_capture([&] { return allocate() == CUDA_SUCCESS ? release() : CUDA_ERROR_UNKNOWN; }),
      harmless);
  check(allocate());
  EXPECT_NE(during_capture(release).first, CUDA_SUCCESS);
  EXPECT_EQ(release(), CUDA_SUCCESS);
}

TEST_F(MILLPOND_SUITE, the_drivers_pinned_memory_is_shared_with_a_forked_child) {
  for (const std::size_t bytes : {std::size_t{64}, 4 * mib}) {
    const pinned_bytes memory = pin(bytes);
    char& last = memory.get()[bytes - 1];
    last = 1;
    const pid_t child = fork();
    if (child == 0) _exit(std::exchange(last, 2) == 1 ? 0 : 1);
    int status = -1;
    ASSERT_EQ(waitpid(child, &status, 0), child);
    EXPECT_EQ(status, 0);
    EXPECT_EQ(last, 2);
  }
}

}  // namespace
}  // namespace millpond::test
