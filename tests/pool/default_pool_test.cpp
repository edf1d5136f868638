#include <dlfcn.h>

#include <cstdlib>
#include <stdexcept>

#include "pool/fixture.hpp"

namespace millpond::test {
namespace {

// A default pool lasts as long as its process.
using defaults = pool_test;

template <class Function>
Function* from_plug_in(const char* path, const char* name) {
  void* const library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  void* const symbol = library != nullptr ? dlsym(library, name) : nullptr;
  if (symbol == nullptr) throw std::runtime_error{dlerror()};
  return reinterpret_cast<Function*>(symbol);
}

TEST_F(defaults, each_device_has_one_for_all_threads) {
  in_fresh_process([] {
    auto rival = std::async(std::launch::async, [] { return default_pool(); });
    const device_pool first = default_pool();
    EXPECT_TRUE(rival.get() == first);
    const context_scope scope{primary_context(1)};
    EXPECT_EQ(default_pool().device().value(), 1);
    EXPECT_TRUE(default_pool(device_id{0}) == first);
    EXPECT_EQ(default_pool(plain_device).backend(), pool_backend::chunks);
  });
}

TEST_F(defaults, take_their_settings_from_the_environment_once_those_are_valid) {
  in_fresh_process([] {
    setenv("MILLPOND_CONF", "limit:soon", 1);
    EXPECT_THROW(std::ignore = default_pool(), std::invalid_argument);
    setenv("MILLPOND_CONF", "limit:1GiB", 1);
    EXPECT_TRUE(default_pool().options().limit == gib);
  });
}

TEST_F(defaults, setting_one_returns_the_one_before_and_leaves_other_devices_alone) {
  in_fresh_process([] {
    const device_pool first{device_id{1}};
    const device_pool second{device_id{1}};
    const device_pool untouched = default_pool();
    EXPECT_FALSE(set_default_pool(first).has_value());
    EXPECT_TRUE(set_default_pool(second) == first);
    EXPECT_TRUE(default_pool(device_id{1}) == second);
    EXPECT_TRUE(default_pool() == untouched);
  });
}

TEST_F(defaults, overrides_may_end_in_any_order_and_under_any_device) {
  in_fresh_process([] {
    const device_pool base = default_pool();
    const device_pool repeated;
    const device_pool between;
    std::optional<scoped_default_pool> oldest{repeated};
    std::optional<scoped_default_pool> middle{between};
    std::optional<scoped_default_pool> newest{repeated};
    on_other_thread([&] { EXPECT_TRUE(default_pool() == repeated); });

    const context_scope scope{primary_context(1)};
    const device_pool other_device = default_pool();
    oldest.reset();
    EXPECT_TRUE(default_pool(device_id{0}) == repeated);
    newest.reset();
    EXPECT_TRUE(default_pool(device_id{0}) == between);
    middle.reset();
    EXPECT_TRUE(default_pool(device_id{0}) == base);
    EXPECT_TRUE(default_pool() == other_device);
  });
}

TEST_F(defaults, an_override_keeps_its_pool_alive_until_it_ends) {
  {
    const scoped_default_pool scope{device_pool{}};
    default_pool().reserve(64 * mib);
    EXPECT_GE(sim::memory().held_bytes, 64 * mib);
  }
  EXPECT_EQ(sim::memory().held_bytes, 0U);
}

TEST_F(defaults, are_shared_by_plug_ins_with_hidden_symbols) {
  in_fresh_process([] {
    const device_pool pool;
    from_plug_in<void(const device_pool*)>(MILLPOND_FIRST_PLUG_IN, "plug_in_set_default")(&pool);
    from_plug_in<void*(std::size_t)>(MILLPOND_SECOND_PLUG_IN, "plug_in_allocate")(kib);
    EXPECT_EQ(pool.usage().live_bytes, kib);
  });
}

}  // namespace
}  // namespace millpond::test
