#include "pool/soak/soak.hpp"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <stdexcept>
#include <thread>
#include <utility>
#include <vector>

#include "pool/soak/site.hpp"

namespace millpond::soak {
namespace {

using namespace std::chrono_literals;
using clock = std::chrono::steady_clock;

constexpr auto longest_step = 30s;
constexpr auto longest_overtime = 30s;

/// The last is that of the thread that leads.
using positions = std::array<position, thread_count + 1>;

std::string describe(const positions& threads) {
  std::string text;
  for (std::size_t i = 0; i < threads.size(); ++i) {
    const char* const step = threads[i].step;
    if (step == nullptr) continue;
    text += "  thread " + std::to_string(i) + ", on " + threads[i].stream.load() +
            " stream: " + step + threads[i].call.load() + '\n';
  }
  return text;
}

void watch(const std::stop_token& stop, const positions& threads) {
  std::array<std::pair<std::uint64_t, clock::time_point>, thread_count + 1> seen;
  seen.fill({0, clock::now()});
  for (; !stop.stop_requested(); std::this_thread::sleep_for(20ms)) {
    for (std::size_t i = 0; i < threads.size(); ++i) {
      if (threads[i].step == nullptr || threads[i].steps != seen[i].first) {
        seen[i] = {threads[i].steps, clock::now()};
      } else if (clock::now() - seen[i].second > longest_step) {
        std::fprintf(stderr, "The soak hangs in thread %zu:\n%s", i, describe(threads).c_str());
        std::_Exit(EXIT_FAILURE);
      }
    }
  }
}

/// What must have happened, and how often it has.
std::vector<std::pair<std::string, std::uint64_t>> count_deeds(const site& shared) {
  std::vector<std::pair<std::string, std::uint64_t>> counts;
  counts.reserve(deed_names.size() + 1);
  for (std::size_t i = 0; i < deed_names.size(); ++i) {
    counts.emplace_back(deed_names[i], shared.counts[i]);
  }
  if (shared.pool.backend() == pool_backend::virtual_memory) {
    counts.emplace_back("pages moved", shared.pool.usage().pages_moved);
  }
  return counts;
}

/// Returns what the workers threw, and where all were at the first failure.
std::string run_workers(site& shared, positions& threads, std::chrono::duration<double> time) {
  std::mutex mutex;
  std::string failures;
  std::vector<std::jthread> workers;
  workers.reserve(thread_count);
  for (unsigned i = 0; i < thread_count; ++i) {
    workers.emplace_back([&, i] {
      try {
        threads[i].enter("starting");
        work(shared, threads[i], i);
      } catch (const std::exception& error) {
        const std::scoped_lock lock{mutex};
        failures += "Thread " + std::to_string(i) + " failed: " + error.what() + '\n';
        if (!shared.stop.exchange(true)) failures += describe(threads);
      }
      threads[i].step = nullptr;
    });
  }
  const auto all_happened = [&] {
    return std::ranges::all_of(count_deeds(shared), [](auto& each) { return each.second != 0; });
  };
  for (const auto end = clock::now() + time; !shared.stop; std::this_thread::sleep_for(20ms)) {
    if (clock::now() > end && (all_happened() || clock::now() > end + longest_overtime)) break;
  }
  shared.stop = true;
  workers.clear();
  return failures;
}

void empty_mail(site& shared) {
  test::synchronize();
  for (; !shared.mail.empty(); shared.mail.pop_front()) {
    const block left = shared.mail.front().contents;
    shared.device.check(stream_ref::legacy(), left);
    shared.pool.deallocate_sync(left.pointer, left.bytes);
  }
}

template <class Pool>
std::string audit(const std::string& name, Pool& pool, std::size_t limit) {
  // The driver reports the end of a graph from a thread of its own, a little later.
  for (const auto end = clock::now() + 2s; clock::now() < end; std::this_thread::sleep_for(10ms)) {
    pool.trim();
    if (pool.usage().held_bytes == 0) break;
  }
  const pool_usage usage = pool.usage();
  if (usage.live_blocks == 0 && usage.held_bytes == 0 && usage.peak_held_bytes <= limit) return {};
  return name + " ends with " + std::to_string(usage.live_blocks) + " blocks, and holds " +
         std::to_string(usage.held_bytes) + " bytes, " + std::to_string(usage.graph_bytes) +
         " of them for graphs. Its peak was " + std::to_string(usage.peak_held_bytes) +
         ", and its limit " + std::to_string(limit) + '\n';
}

pool_options options_for(pool_backend backend) {
  pool_options options;
  options.backend = backend;
  options.limit = device_limit;
  return options;
}

}  // namespace

site::site(pool_backend backend, const kernels& launchers)
    : device{launchers}, pool{device_id{0}, options_for(backend)} {}

std::chrono::duration<double> length(std::chrono::duration<double> usual) {
  const char* const text = std::getenv("MILLPOND_SOAK_SECONDS");
  if (text == nullptr) return usual;
  char* end = nullptr;
  const double seconds = std::strtod(text, &end);
  if (*end == '\0' && seconds > 0 && seconds <= 1e6) return std::chrono::duration<double>{seconds};
  throw std::invalid_argument{"MILLPOND_SOAK_SECONDS must be a number above 0, and up to 1000000"};
}

outcome run(pool_backend backend, std::chrono::duration<double> time, const kernels& device) {
  const test::context_scope context;
  positions threads;
  const std::jthread watchdog{[&](const std::stop_token& stop) { watch(stop, threads); }};
  site shared{backend, device};

  outcome result{.tally = {}, .failures = run_workers(shared, threads, time)};
  const bool ran_through = result.failures.empty();
  threads.back().enter("clearing up");
  for (const auto& [name, count] : count_deeds(shared)) {
    result.tally += "  " + name + ": " + std::to_string(count) + '\n';
    if (count == 0 && ran_through) result.failures += "There were no " + name + '\n';
  }
  if (!ran_through) return result;
  empty_mail(shared);
  result.failures += audit("The device pool", shared.pool, device_limit);
  result.failures += audit("The pinned pool", shared.pinned, pinned_limit);
  return result;
}

void stretch_driver(const kernels& device) {
  const test::context_scope context;
  std::vector<test::owned_stream> streams;
  std::vector<test::owned_event> events;
  std::vector<test::owned_executable> executables;
  for (unsigned i = 0; i < 16 * thread_count; ++i) {
    CUstream stream = streams.emplace_back(test::make_stream()).get();
    test::capture active{stream};
    for (int node = 0; node < 32; ++node) device.delay(stream, {});
    executables.push_back(test::instantiate(active.end()));
    test::check(test::cu().graph_launch(executables.back().get(), stream));
    for (int event = 0; event < 32; ++event) events.push_back(test::record_event(stream));
  }
  test::synchronize();
}

}  // namespace millpond::soak
