#include "share/exporter.hpp"

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <chrono>
#include <map>
#include <stdexcept>

#include "driver/scopes.hpp"
#include "share/channel.hpp"
#include "share/protocol.hpp"
#include "support/background_thread.hpp"

namespace millpond::sharing {
namespace {

// A process that was killed closes its socket before the driver has stopped its kernels. One that
// can't be watched, as in another container, is given this long.
constexpr std::chrono::milliseconds time_to_die{2000};
constexpr std::chrono::milliseconds pause_after_failure{10};

struct exporting_pools {
  std::mutex mutex;
  std::optional<export_key> process;
  std::map<std::uint64_t, std::weak_ptr<pool>> by_number;
  std::uint64_t last_number = 0;
};

// Never destroyed, since its threads run until the process ends.
exporting_pools& the_exporters() {
  static auto* const all = new exporting_pools;
  return *all;
}

std::shared_ptr<pool> pool_numbered(std::uint64_t number) {
  const std::lock_guard lock{the_exporters().mutex};
  const auto found = the_exporters().by_number.find(number);
  return found != the_exporters().by_number.end() ? found->second.lock() : nullptr;
}

/// Serves one importing process, on a thread of its own, so that none can hold up another.
class service {
 public:
  explicit service(descriptor socket) noexcept : line_{std::move(socket)} {}

  void run() noexcept {
    descriptor importer;
    try {
      const ucred peer = line_.peer();
      if (peer.uid != geteuid()) {
        std::ignore = line_.send(answer::refusal("it shares only with processes of its own user"));
        return;
      }
      importer = descriptor{static_cast<int>(syscall(SYS_pidfd_open, peer.pid, 0))};
      bool is_there = line_.send(answer{});
      for (request asked; is_there && line_.receive(asked);) is_there = serve(asked);
    } catch (...) {
      report_current_exception();
    }
    if (holds_.empty()) return;
    // A descriptor that is none is never ready.
    pollfd ending{importer.get(), POLLIN, 0};
    std::ignore = poll(&ending, 1, static_cast<int>(time_to_die.count()));
  }

 private:
  struct held_block {
    std::shared_ptr<const import_hold> hold;
    device_id device;
  };

  /// An export and its close cost a millisecond while the driver has no other descriptor out, and
  /// else a twentieth of that. So one stays open, as long as a hold keeps its page anyway.
  struct sent_page {
    std::uint64_t hold = 0;
    descriptor page;
  };

  bool serve(const request& asked) {
    if (asked.what == wish::hold) return open_hold(asked);
    const auto found = holds_.find(asked.hold);
    if (found == holds_.end()) return false;
    if (asked.what == wish::pages) return send_pages(found->second, asked);
    if (last_sent_.hold == asked.hold) last_sent_ = {};
    holds_.erase(found);
    return line_.send(answer{});
  }

  /// Gives the importer the words of whatever `step` throws.
  template <class Step>
  static answer attempt(Step step) {
    const driver::background_call call;
    if (!call) return answer::refusal("it is exiting");
    try {
      return step();
    } catch (const std::exception& error) {
      return answer::refusal(lacks_descriptors() ? "it " + out_of_descriptors() : error.what());
    }
  }

  bool open_hold(const request& asked) {
    std::shared_ptr<const import_hold> hold;
    const answer reply = attempt([&] {
      const std::shared_ptr<pool> home = pool_numbered(asked.pool);
      if (home != nullptr) hold = home->hold_for_import(asked.address, asked.key);
      if (hold == nullptr) return answer::refusal("the block has been freed");
      holds_.emplace(++last_hold_, held_block{hold, home->device().value()});
      return answer{last_hold_, hold->offset(), hold->bytes(), hold->pages().size(), {}};
    });
    bool is_there = line_.send(reply);
    for (std::size_t done = 0; is_there && done < reply.page_count;) {
      page_list list{};
      for (std::size_t at = 0; at < list.size() && done < reply.page_count; ++at) {
        const driver::page& each = *hold->pages()[done++];
        list[at] = {each.serial(), each.bytes()};
      }
      is_there = line_.send(list);
    }
    return is_there;
  }

  bool send_pages(const held_block& from, const request& asked) {
    if (asked.count > asked.pages.size()) return false;
    for (const std::uint64_t index : std::span{asked.pages}.first(asked.count)) {
      bool is_there = true;
      const answer outcome = attempt([&] {
        const driver::call_scope scope{driver::primary_context(from.device)};
        descriptor page{from.hold->pages().at(index)->export_descriptor()};
        page.keep_from_children();
        is_there = line_.send(answer{}, page);
        last_sent_ = {asked.hold, std::move(page)};
        return answer{};
      });
      if (!is_there || (outcome.is_refusal() && !line_.send(outcome))) return false;
    }
    return true;
  }

  channel line_;
  std::map<std::uint64_t, held_block> holds_;
  sent_page last_sent_;
  std::uint64_t last_hold_ = 0;
};

descriptor accept_one(const descriptor& listener) {
  descriptor taken{accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC)};
  if (taken) taken.keep_from_children();
  return taken;
}

// With no descriptor left the caller would wait for ever, so a spare one makes room for a refusal.
void take_connections(const descriptor& listener, descriptor spare) noexcept {
  for (;;) {
    try {
      pollfd calling{listener.get(), POLLIN, 0};
      if (poll(&calling, 1, -1) < 0) throw_system_failure("poll");
      if (descriptor taken = accept_one(listener)) {
        start_in_background([own = service{std::move(taken)}]() mutable { own.run(); });
        continue;
      }
      if (lacks_descriptors() && spare) {
        spare = {};
        const channel refused{accept_one(listener)};
        std::ignore = refused.send(answer::refusal("it " + out_of_descriptors()));
      }
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the caller sees it end.
    }
    if (!spare) spare = descriptor{eventfd(0, EFD_CLOEXEC)};
    std::this_thread::sleep_for(pause_after_failure);
  }
}

export_key start_listening() {
  const export_key process = make_export_key();
  descriptor spare{eventfd(0, EFD_CLOEXEC)};
  start_in_background(
      [listener = listen_at(socket_name(process)), spare = std::move(spare)]() mutable {
        take_connections(listener, std::move(spare));
      });
  return process;
}

}  // namespace

std::string publish(pool& home, const exported_block& block) {
  exporting_pools& all = the_exporters();
  const std::weak_ptr<pool> wanted = home.weak_from_this();
  const std::lock_guard lock{all.mutex};
  if (!all.process) all.process = start_listening();
  std::erase_if(all.by_number, [](const auto& each) { return each.second.expired(); });
  auto found = std::ranges::find_if(all.by_number, [&](const auto& each) {
    return !each.second.owner_before(wanted) && !wanted.owner_before(each.second);
  });
  if (found == all.by_number.end()) found = all.by_number.emplace(++all.last_number, wanted).first;
  return block_handle{*all.process, found->first, block}.text();
}

}  // namespace millpond::sharing
