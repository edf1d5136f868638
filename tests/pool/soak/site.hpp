#pragma once

// What the threads of a soak share.

#include <array>
#include <atomic>
#include <deque>
#include <mutex>
#include <string_view>

#include <millpond/device_pool.hpp>
#include <millpond/pinned_pool.hpp>

#include "pool/soak/soak.hpp"
#include "pool/soak/turnstile.hpp"
#include "support/driver.hpp"

namespace millpond::soak {

using test::mib;

inline constexpr unsigned thread_count = 16;
/// Less than the threads would like to hold, so that they take memory from each other all the time.
inline constexpr std::size_t device_limit = 384 * mib;
inline constexpr std::size_t pinned_limit = 32 * mib;

inline constexpr auto deed_names =
    std::to_array<std::string_view>({"blocks",
                                     "synchronous blocks",
                                     "pinned blocks",
                                     "refusals",
                                     "hand-overs",
                                     "calls of use_on",
                                     "non-blocking streams",
                                     "blocking streams",
                                     "per-thread streams",
                                     "spells on the legacy stream",
                                     "declared streams",
                                     "global captures",
                                     "thread-local captures",
                                     "relaxed captures",
                                     "captures of blocking streams",
                                     "captures of declared streams",
                                     "forks and joins",
                                     "blocks born and freed in a capture",
                                     "blocks that outlived their capture",
                                     "older blocks freed in a capture",
                                     "replays",
                                     "trims",
                                     "new limits"});

/// Something that must happen in every soak. A name that isn't in the list doesn't compile.
struct deed {
  consteval deed(const char* name) {  // NOLINT(google-explicit-constructor)
    while (deed_names.at(index) != name) ++index;
  }

  std::size_t index = 0;
};

/// Where a thread is, for the watchdog.
struct position {
  void enter(const char* name) {
    step = name;
    call = "";
    ++steps;
  }

  /// Null while the thread has nothing to do.
  std::atomic<const char*> step{nullptr};
  std::atomic<const char*> call{""};
  std::atomic<const char*> stream{"no"};
  std::atomic<std::uint64_t> steps{0};
};

/// A block on its way to another thread.
struct parcel {
  block contents;
  test::owned_event written;
};

struct site {
  site(pool_backend backend, const kernels& launchers);

  void note(deed done) { ++counts.at(done.index); }

  const kernels& device;
  device_pool pool;
  pinned_pool pinned{{pinned_limit}};
  turnstile turns;
  std::atomic<bool> stop{false};
  std::array<std::atomic<std::uint64_t>, deed_names.size()> counts{};

  std::mutex mail_mutex;
  std::deque<parcel> mail;
};

/// One thread's share, until `stop`. It frees all its blocks but those in the mail.
void work(site& shared, position& where, unsigned seed);

}  // namespace millpond::soak
