#include <cstddef>
#include <cstdio>

#include <millpond/millpond.hpp>

#if defined(CUDA_VERSION) || defined(CUDART_VERSION)
#error "The public headers must not include CUDA's"
#endif
#ifdef EXPECTED_STANDARD
static_assert(__cplusplus == EXPECTED_STANDARD);
#endif

int main() {
  constexpr std::size_t bytes = 1000;
  millpond::device_pool pool;
  const millpond::stream stream;
  void* block = pool.allocate(stream, bytes);
  const std::size_t live_bytes = pool.usage().live_bytes;
  pool.deallocate(stream, block, bytes);

  std::printf("millpond %s held %zu live bytes\n", MILLPOND_VERSION_STRING, live_bytes);
  return block != nullptr && live_bytes == bytes && pool.usage().live_bytes == 0 ? 0 : 1;
}
