#include <cmath>
#include <future>
#include <optional>
#include <random>
#include <thread>
#include <utility>
#include <vector>

#include "pool/soak/site.hpp"

namespace millpond::soak {
namespace {

using test::cu;

constexpr std::size_t most_blocks = 12;
constexpr std::size_t most_graphs = 2;
constexpr std::size_t largest_block = 32 * mib;
constexpr std::size_t largest_in_graph = 4 * mib;

/// Runs the test's own driver calls, some of which would ruin another thread's global capture. The
/// pools are always called in the thread's usual mode.
template <class Calls>
void relaxed(Calls calls) {
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
  test::check(cu().exchange_capture_mode(&mode));
  calls();
  test::check(cu().exchange_capture_mode(&mode));
}

void follow(stream_ref later, stream_ref earlier) {
  relaxed([&] { test::wait_for_stream(later.get(), earlier.get()); });
}

enum class stream_kind { non_blocking, declared, blocking, per_thread, legacy };
constexpr unsigned stream_kinds = 5;

struct graph {
  test::owned_executable executable;
  /// Born in the capture and written by each launch. Null once it is freed.
  block output;
};

class worker {
 public:
  worker(site& shared, position& where, unsigned seed)
      : site_{shared}, where_{where}, random_{seed} {}

  /// From a stream's birth to its death.
  void live_on(stream_kind kind) {
    kind_ = kind;
    where_.enter("making a stream");
    relaxed([&] { side_ = test::make_stream(); });
    switch (kind) {
      case stream_kind::non_blocking:
        site_.note("non-blocking streams");
        return live_on_new_stream("a non-blocking");
      case stream_kind::declared:
        site_.note("declared streams");
        return live_on_new_stream("a declared");
      case stream_kind::blocking:
        site_.note("blocking streams");
        return live_on_new_stream("a blocking");
      case stream_kind::per_thread: site_.note("per-thread streams"); return live_on_new_thread();
      case stream_kind::legacy:
        site_.note("spells on the legacy stream");
        return live("the legacy", CU_STREAM_LEGACY);
    }
  }

 private:
  using turn = std::optional<turnstile::turn>;

  void live_on_new_stream(const char* name) {
    test::owned_stream made;
    relaxed([&] {
      made = kind_ == stream_kind::blocking ? test::make_blocking_stream() : test::make_stream();
    });
    declaration declared;
    if (kind_ == stream_kind::declared) declared = site_.pool.declare_stream(made);
    live(name, made.get());
    where_.enter("destroying a stream");
    declared.end();
    relaxed([&] { made.reset(); });
  }

  // CUDA doesn't say that a thread's first and last moments leave captures alone.
  void live_on_new_thread() {
    turn alone;
    wait(alone, activity::synchronizing);
    std::packaged_task<void()> life{[&] {
      const test::context_scope context;
      site_.device.delay(CU_STREAM_PER_THREAD, {});
      alone.reset();
      live("a per-thread", CU_STREAM_PER_THREAD);
      where_.enter("ending a thread");
      wait(alone, activity::synchronizing);
    }};
    std::future<void> ended = life.get_future();
    std::thread{std::move(life)}.join();
    ended.get();
  }

  // Some lives are short, and some so long that the pool fences the stream rarely. Each ends with
  // work pending, which the next doesn't wait for.
  void live(const char* name, CUstream stream) {
    where_.stream = name;
    stream_ = stream;
    for (std::size_t left = log_uniform(16, 4096); left > 0 && !site_.stop; --left) step();
    on_stream("freeing all", &worker::free_all);
    while (!graphs_.empty()) drop_graph();
    relaxed([&] { side_.reset(); });
  }

  void step() {
    const std::size_t choice = below(4000);
    if (choice < 2) return trim();
    if (choice < 6) return set_limit();
    if (choice < 40 && kind_ != stream_kind::legacy) return capture();
    if (choice < 80) return use_synchronous_block();
    if (choice < 120) return on_stream("waiting for its stream", &worker::catch_up);
    if (choice < 240) return on_stream("a delay", &worker::delay);
    if (choice < 360) return on_stream("staging", &worker::stage);
    if (choice < 480 && !graphs_.empty()) return on_stream("a replay", &worker::replay);
    if (blocks_.empty() || (below(5) < 3 && blocks_.size() < most_blocks)) {
      return on_stream("allocating", &worker::allocate);
    }
    if (choice % 16 == 0) return on_stream("a hand-over", &worker::hand_over);
    if (choice % 16 == 1) return on_stream("use_on", &worker::free_under_a_reader);
    on_stream("freeing", &worker::free_any);
  }

  void on_stream(const char* name, void (worker::*action)()) {
    where_.enter(name);
    turn legacy;
    if (kind_ == stream_kind::legacy) wait(legacy, activity::legacy);
    (this->*action)();
  }

  void wait(turn& mine, activity wanted) {
    where_.call = ", waiting for its turn";
    mine.emplace(site_.turns, wanted);
    where_.call = "";
  }

  // Blocks

  /// Written, or null if the pool refuses.
  block take(stream_ref stream, std::size_t largest) {
    block taken{nullptr, draw_bytes(largest)};
    if (obtain(taken, [&] { return site_.pool.allocate(stream, taken.bytes); })) {
      taken.seed = site_.device.write(stream, taken);
      site_.note("blocks");
    }
    return taken;
  }

  template <class Allocate>
  bool obtain(block& wanted, Allocate allocate) {
    where_.call = ", in allocate";
    try {
      wanted.pointer = allocate();
    } catch (const out_of_memory&) {
      site_.note("refusals");
    }
    where_.call = "";
    return wanted.pointer != nullptr;
  }

  void check_and_free(stream_ref stream, block used) {
    if (used.pointer == nullptr) return;
    site_.device.check(stream, used);
    where_.call = ", in deallocate";
    site_.pool.deallocate(stream, used.pointer, used.bytes);
    where_.call = "";
  }

  block pick() {
    std::swap(blocks_[below(blocks_.size())], blocks_.back());
    const block picked = blocks_.back();
    blocks_.pop_back();
    return picked;
  }

  void allocate() {
    const block taken = take(stream_, largest_block);
    if (taken.pointer != nullptr) return blocks_.push_back(taken);
    if (!blocks_.empty()) free_any();
  }

  void free_any() { check_and_free(stream_, pick()); }

  void free_all() {
    delay();
    while (!blocks_.empty()) free_any();
    for (graph& each : graphs_) free_output(each);
  }

  void free_under_a_reader() { free_under_side_stream(pick()); }

  void free_under_side_stream(block used) {
    if (used.pointer == nullptr) return;
    follow(side_, stream_);
    site_.pool.use_on(used.pointer, side_);
    site_.device.delay(side_, std::chrono::microseconds{300});
    site_.device.check(side_, used);
    check_and_free(stream_, used);
    site_.note("calls of use_on");
  }

  // The parcel that it gets is several hand-overs old, and its stream may be gone.
  void hand_over() {
    parcel passing{pick(), nullptr};
    relaxed([&] { passing.written = test::record_event(stream_); });
    {
      const std::scoped_lock lock{site_.mail_mutex};
      site_.mail.push_back(std::move(passing));
      if (site_.mail.size() <= 4) return;
      passing = std::move(site_.mail.front());
      site_.mail.pop_front();
    }
    relaxed([&] {
      test::check(cu().stream_wait_event(stream_, passing.written.get(), 0));
      passing.written.reset();
    });
    blocks_.push_back(passing.contents);
    site_.note("hand-overs");
  }

  // Both halves of the synchronous pair are calls on the legacy stream.
  void use_synchronous_block() {
    where_.enter("the synchronous pair");
    turn legacy;
    wait(legacy, activity::legacy);
    block used{nullptr, draw_bytes(largest_in_graph)};
    if (!obtain(used, [&] { return site_.pool.allocate_sync(used.bytes); })) return;
    used.seed = site_.device.write(side_, used);
    follow(stream_ref::legacy(), side_);
    site_.device.check(stream_ref::legacy(), used);
    site_.pool.deallocate_sync(used.pointer, used.bytes);
    site_.note("synchronous blocks");
  }

  // If the block came too early, the CPU spoils the pattern of the one who had it.
  void stage() {
    block used{nullptr, draw_bytes(mib / 2)};
    if (!obtain(used, [&] { return site_.pinned.allocate(stream_, used.bytes); })) return;
    site_.device.scribble(used);
    used.seed = site_.device.write(stream_, used);
    delay();
    site_.device.check(stream_, used);
    site_.pinned.deallocate(stream_, used.pointer, used.bytes);
    site_.note("pinned blocks");
  }

  // Graphs

  void capture() {
    if (graphs_.size() == most_graphs) {
      on_stream("freeing a graph's block", &worker::free_oldest_output);
      drop_graph();
    }
    where_.enter("a capture");
    const bool blocks_legacy = kind_ == stream_kind::blocking || kind_ == stream_kind::per_thread;
    graph made;
    test::owned_graph captured;
    {
      turn apart;
      wait(apart, blocks_legacy ? activity::blocking_capture : activity::capture);
      declaration announced;
      if (kind_ == stream_kind::declared) announced = site_.pool.announce_capture();
      test::capture active{stream_, draw_mode()};
      made.output = fill_capture();
      where_.enter("ending a capture");
      captured = active.end();
    }
    where_.enter("instantiating a graph");
    relaxed([&] {
      made.executable = test::instantiate(captured);
      captured.reset();
    });
    graphs_.push_back(std::move(made));
    launch(graphs_.back());
    if (blocks_legacy) site_.note("captures of blocking streams");
    if (kind_ == stream_kind::declared) site_.note("captures of declared streams");
  }

  CUstreamCaptureMode draw_mode() {
    switch (below(3)) {
      case 0: site_.note("global captures"); return CU_STREAM_CAPTURE_MODE_GLOBAL;
      case 1: site_.note("thread-local captures"); return CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
      default: site_.note("relaxed captures"); return CU_STREAM_CAPTURE_MODE_RELAXED;
    }
  }

  /// Returns the graph's output.
  block fill_capture() {
    delay();
    use_temporaries(stream_);
    if (below(2) == 0) {
      follow(side_, stream_);
      use_temporaries(side_);
      const block from_side = take(side_, largest_in_graph);
      use_temporaries(stream_);
      free_under_side_stream(take(stream_, largest_in_graph));
      use_temporaries(stream_);
      follow(stream_, side_);
      check_and_free(stream_, from_side);
      site_.note("forks and joins");
    }
    const block output = take(stream_, largest_in_graph);
    if (output.pointer != nullptr) site_.note("blocks that outlived their capture");
    // Last, since the capture may reuse what it frees, and each launch checks this pattern anew.
    if (!blocks_.empty() && below(2) == 0) {
      free_any();
      site_.note("older blocks freed in a capture");
    }
    return output;
  }

  void use_temporaries(stream_ref stream) {
    for (std::size_t left = below(3); left > 0; --left) {
      const block used = take(stream, largest_in_graph);
      check_and_free(stream, used);
      if (used.pointer != nullptr) site_.note("blocks born and freed in a capture");
    }
  }

  void launch(const graph& launched) {
    relaxed([&] { test::check(cu().graph_launch(launched.executable.get(), stream_)); });
    if (launched.output.pointer != nullptr) site_.device.check(stream_, launched.output);
  }

  // Later launches still write to an output that is freed.
  void replay() {
    graph& chosen = graphs_[below(graphs_.size())];
    launch(chosen);
    if (below(8) == 0) free_output(chosen);
    site_.note("replays");
  }

  void free_output(graph& owner) { check_and_free(stream_, std::exchange(owner.output, {})); }
  void free_oldest_output() { free_output(graphs_.front()); }

  // Its launches may be pending. Destroying an executable can ruin a capture.
  void drop_graph() {
    where_.enter("destroying a graph");
    turn alone;
    wait(alone, activity::synchronizing);
    graphs_.erase(graphs_.begin());
  }

  // The rest

  void trim() {
    where_.enter("a trim");
    turn alone;
    wait(alone, activity::synchronizing);
    site_.pool.trim(below(2) * below(device_limit));
    if (below(4) == 0) site_.pinned.trim();
    site_.note("trims");
  }

  void set_limit() {
    where_.enter("set_limit");
    site_.pool.set_limit(device_limit - below(2) * below(device_limit / 3));
    site_.note("new limits");
  }

  void delay() { site_.device.delay(stream_, std::chrono::microseconds{below(500)}); }

  void catch_up() {
    relaxed([&] { test::check(cu().event_synchronize(test::record_event(stream_).get())); });
  }

  std::size_t below(std::size_t bound) { return random_() % bound; }

  std::size_t log_uniform(double least, double most) {
    std::uniform_real_distribution exponent{std::log(least), std::log(most)};
    return static_cast<std::size_t>(std::exp(exponent(random_)));
  }

  // The kernels work on words.
  std::size_t draw_bytes(std::size_t largest) {
    return log_uniform(256, static_cast<double>(largest)) / 4 * 4;
  }

  site& site_;
  position& where_;
  std::mt19937_64 random_;
  stream_kind kind_ = stream_kind::non_blocking;
  CUstream stream_ = nullptr;
  /// Non-blocking. It reads beside `stream_`, and is the other branch of its captures.
  test::owned_stream side_;
  std::vector<block> blocks_;
  std::vector<graph> graphs_;
};

}  // namespace

void work(site& shared, position& where, unsigned seed) {
  // The thread's first launch sets up the runtime's state for it.
  std::optional<turnstile::turn> alone{std::in_place, shared.turns, activity::synchronizing};
  const test::context_scope context;
  shared.device.delay(stream_ref::legacy(), {});
  alone.reset();
  worker self{shared, where, seed};
  for (unsigned life = seed; !shared.stop; ++life) {
    self.live_on(static_cast<stream_kind>(life % stream_kinds));
  }
}

}  // namespace millpond::soak
