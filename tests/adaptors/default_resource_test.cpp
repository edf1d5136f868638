#include <dlfcn.h>

#include <stdexcept>

#include "adaptors/upstreams.hpp"

namespace millpond::test {
namespace {

constexpr device_id first_device{0};
constexpr device_id second_device{1};

// Overrides keep the process's own default pools, which never die, out of the tests.
class default_resources : public pool_test {
 protected:
  void SetUp() override {
    pool_test::SetUp();
    first_.emplace(device_pool{first_device});
    second_.emplace(device_pool{second_device});
  }
  void TearDown() override {
    reset_default_resource(first_device);
    reset_default_resource(second_device);
    first_.reset();
    second_.reset();
    pool_test::TearDown();
  }

 private:
  std::optional<scoped_default_pool> first_;
  std::optional<scoped_default_pool> second_;
};

template <class Function>
Function* plug_in_function(const char* path, const char* name) {
  void* const library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  void* const symbol = library != nullptr ? dlsym(library, name) : nullptr;
  if (symbol == nullptr) throw std::runtime_error{dlerror()};
  return reinterpret_cast<Function*>(symbol);
}

TEST_F(default_resources, follow_the_default_pool_while_none_is_installed) {
  EXPECT_TRUE(get_default_resource() == default_pool());
  const device_pool pool;
  const scoped_default_pool newer{pool};
  EXPECT_TRUE(get_default_resource() == pool);

  const fake_upstream installed;
  EXPECT_TRUE(set_default_resource(installed) == pool);
  const scoped_default_pool newest{device_pool{}};
  on_other_thread([&] { EXPECT_TRUE(get_default_resource() == installed); });
  EXPECT_TRUE(set_default_resource(fake_upstream{}) == installed);
  reset_default_resource();
  EXPECT_TRUE(get_default_resource() == default_pool());
}

TEST_F(default_resources, are_installed_on_their_own_device_or_else_the_named_or_current_one) {
  const statistics_adaptor of_second{default_pool(second_device)};
  set_default_resource(of_second);
  EXPECT_TRUE(get_default_resource(second_device) == of_second);
  EXPECT_THROW(set_default_resource(of_second, first_device), std::invalid_argument);
  EXPECT_THROW(set_default_resource(any_resource<>{}), std::invalid_argument);
  EXPECT_THROW(set_default_resource(fake_upstream{}, device_id{99}), std::invalid_argument);
  EXPECT_THROW(std::ignore = get_default_resource(device_id{-1}), std::invalid_argument);

  const fake_upstream anywhere;
  const context_scope scope{primary_context(1)};
  set_default_resource(anywhere);
  EXPECT_TRUE(get_default_resource(second_device) == anywhere);
  EXPECT_TRUE(get_default_resource(first_device) == default_pool(first_device));
}

TEST_F(default_resources, overrides_end_in_any_order_and_under_any_device) {
  const fake_upstream base;
  const fake_upstream older;
  const fake_upstream newer;
  std::optional<scoped_default_resource> first{older};
  std::optional<scoped_default_resource> second{newer};
  set_default_resource(base);

  const context_scope scope{primary_context(1)};
  first.reset();
  EXPECT_TRUE(get_default_resource(first_device) == newer);
  second.reset();
  EXPECT_TRUE(get_default_resource(first_device) == base);
  EXPECT_TRUE(get_default_resource() == default_pool(second_device));
  EXPECT_EQ(current_context(), primary_context(1));
}

TEST_F(default_resources, a_replaced_one_dies_under_no_lock_although_other_threads_asked_for_it) {
  bool died = false;
  {
    const fake_upstream upstream;
    const std::shared_ptr<void> probe{nullptr, [&](void*) { died = !!get_default_resource(); }};
    upstream->hook = [probe](const upstream_call&) {};
    set_default_resource(upstream);
  }
  on_threads(3, [](unsigned /*index*/) { take_and_free(get_default_resource(), 1); });
  reset_default_resource();
  EXPECT_TRUE(died);
}

TEST_F(default_resources, are_shared_by_plug_ins_with_hidden_symbols) {
  set_default_resource(fake_upstream{});
  plug_in_function<void()>(MILLPOND_FIRST_PLUG_IN, "plug_in_install_counter")();
  void* const pointer =
      plug_in_function<void*(std::size_t)>(MILLPOND_SECOND_PLUG_IN, "plug_in_allocate")(kib);
  for (const char* const path : {MILLPOND_FIRST_PLUG_IN, MILLPOND_SECOND_PLUG_IN}) {
    EXPECT_EQ(plug_in_function<std::int64_t()>(path, "plug_in_count")(), 1);
  }
  default_resource{}.deallocate_sync(pointer, kib);
}

TEST_F(default_resources, the_stateless_one_takes_the_device_from_the_stream) {
  const owned_stream stream = make_stream(primary_context(1));
  default_resource resource;
  void* const on_second = resource.allocate(stream, kib);
  void* const on_first = resource.allocate_sync(2 * kib);
  EXPECT_EQ(default_pool(second_device).usage().live_bytes, kib);
  EXPECT_EQ(default_pool(first_device).usage().live_bytes, 2 * kib);
  resource.deallocate(stream, on_second, kib);
  const context_scope scope{primary_context(1)};
  resource.deallocate_sync(on_first, 2 * kib);
  EXPECT_EQ(default_pool(second_device).usage().live_bytes, 0U);
  EXPECT_EQ(default_pool(first_device).usage().live_bytes, 0U);
}

TEST_F(default_resources, a_free_reaches_the_maker_under_its_device_after_the_default_changed) {
  std::vector<CUcontext> contexts;
  std::weak_ptr<fake_upstream::state> maker;
  void* pointer = nullptr;
  {
    const fake_upstream upstream;
    upstream->hook = [&](const upstream_call&) { contexts.push_back(current_context()); };
    maker = upstream.watch();
    const scoped_default_resource installed{upstream};
    pointer = default_resource{}.allocate(some_stream, kib);
  }
  const context_scope scope{primary_context(1)};
  default_resource{}.deallocate(some_stream, pointer, kib);
  EXPECT_TRUE(contexts == std::vector(2, primary_context(0)));
  EXPECT_TRUE(maker.expired());
  EXPECT_EQ(current_context(), primary_context(1));

  default_resource{}.deallocate(some_stream, pointer, kib);
  EXPECT_EQ(take_reports().at(0).kind, error_kind::invalid_free);
}

TEST_F(default_resources, the_stateless_one_cannot_be_installed_nor_an_adaptor_over_it) {
  const tracking_adaptor stack{limit_adaptor{default_resource{}, gib}};
  EXPECT_THROW(set_default_resource(default_resource{}), std::invalid_argument);
  EXPECT_TRUE(mentions(thrown<std::invalid_argument>([&] { scoped_default_resource scope{stack}; }),
                       "would call itself"));
  EXPECT_TRUE(get_default_resource() == default_pool());
}

TEST_F(default_resources, a_loop_that_installing_cannot_see_throws_at_the_allocation) {
  const fake_upstream looping;
  looping->hook = [](const upstream_call& call) { take_and_free(default_resource{}, call.bytes); };
  for (const any_resource<>& loop : {any_resource<>{looping}, {caching_pool{default_resource{}}}}) {
    const scoped_default_resource installed{loop};
    EXPECT_TRUE(
        mentions(thrown<std::logic_error>([&] { take_and_free(get_default_resource(), 1); }),
                 "calls itself"));
  }
  EXPECT_NO_THROW(take_and_free(default_resource{}, kib));
}

TEST_F(default_resources, every_block_goes_home_while_threads_change_the_default) {
  const fake_upstream upstream;
  const std::vector<tracking_adaptor<>> makers{tracking_adaptor{upstream},
                                               tracking_adaptor{upstream}};
  set_default_resource(makers[0]);
  on_threads(4, [&](unsigned index) {
    for (int call = 0; call < 300; ++call) {
      std::optional<scoped_default_resource> installed;
      if (index < 2) installed.emplace(makers[index]);
      take_and_free(default_resource{}, kib);
    }
  });
  EXPECT_EQ(makers[0].live_bytes() + makers[1].live_bytes(), 0U);
}

}  // namespace
}  // namespace millpond::test
