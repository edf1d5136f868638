#include "caller/open_scopes.hpp"

#include <pthread.h>

#include <mutex>
#include <new>
#include <utility>
#include <vector>

namespace millpond::tracing {
namespace {

constinit std::mutex names_mutex;

// The oldest first. Never destroyed, and a fork waits for the lock, so that any process can use it.
std::vector<const scope_name*>& open_names() {
  static auto* const names = [] {
    const auto unlock = [] { names_mutex.unlock(); };
    if (pthread_atfork([] { names_mutex.lock(); }, unlock, unlock) != 0) throw std::bad_alloc{};
    return new std::vector<const scope_name*>;
  }();
  return *names;
}

}  // namespace

scope_name::scope_name(std::string name, const thread_mark* thread)
    : name_{std::move(name)}, thread_{thread} {
  auto& names = open_names();
  const std::lock_guard lock{names_mutex};
  names.push_back(this);
  ++scope_cache::changes;
}

scope_name::~scope_name() {
  const std::lock_guard lock{names_mutex};
  std::erase(open_names(), this);
  ++scope_cache::changes;
}

void scope_cache::refresh() noexcept try {
  std::string path;
  {
    const std::lock_guard lock{names_mutex};
    seen_ = changes;
    for (const scope_name* const each : open_names()) {
      if (each->thread_ != nullptr && !each->thread_->is_this_thread()) continue;
      path.append(path.empty() ? "" : "/").append(each->name_, 0, max_label_bytes + 1);
      if (path.size() > max_label_bytes) break;
    }
  }
  path_ = label_of(path);
} catch (const std::bad_alloc&) {
  path_ = nullptr;
}

}  // namespace millpond::tracing
