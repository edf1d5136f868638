// The calls that change what the pools may do on a device: peers, a reset and captures.

#include <map>
#include <mutex>
#include <thread>

#include "driver/scopes.hpp"
#include "driver/stream.hpp"
#include "intercept/handlers.hpp"
#include "intercept/ledger.hpp"
#include "order/capture_gate.hpp"

namespace millpond::intercept {
namespace {

/// The per-thread handle names another stream on each thread.
using capture_key = std::pair<CUstream, std::thread::id>;

capture_key key_of(CUstream stream) {
  return {stream, stream == CU_STREAM_PER_THREAD ? std::this_thread::get_id() : std::thread::id{}};
}

struct capture_list {
  std::mutex mutex;
  std::map<capture_key, std::shared_ptr<void>> announcements;
};

// Never destroyed, since a global's destructor may end a capture.
capture_list& the_captures() {
  static auto* const all = new capture_list;
  return *all;
}

}  // namespace

CUresult enable_peer(real_call<CUcontext, unsigned> real, CUcontext owner, unsigned flags) {
  const CUresult result = real(owner, flags);
  if (result != CUDA_SUCCESS) return result;
  const verdict ours = attempt([&] {
    admit_device(current_device());
    add_reader(device_of(owner), driver::current_context());
    return CUDA_SUCCESS;
  });
  return ours.value_or(result);
}

CUresult reset_device(real_call<CUdevice> real, CUdevice device) {
  std::ignore = attempt([&] {
    if (device >= 0 && device < driver::load()) {
      close_ipc_handles(device_id{device});
      retire(device_id{device});
    }
    return std::nullopt;
  });
  return real(device);
}

std::shared_ptr<void> announce_capture_on(CUstream stream) noexcept {
  std::shared_ptr<void> announcement;
  std::ignore = attempt([&] {
    driver::load();
    announcement = close_capture_gate(driver::is_default_stream(stream)
                                          ? current_device()
                                          : device_of(driver::context_of(stream)));
    return std::nullopt;
  });
  return announcement;
}

void keep_until_capture_ends(CUstream stream, std::shared_ptr<void> announcement) noexcept {
  std::ignore = attempt([&] {
    const std::lock_guard lock{the_captures().mutex};
    the_captures().announcements[key_of(stream)] = std::move(announcement);
    return std::nullopt;
  });
}

// Some failures end the capture, and others leave it running.
CUresult end_capture(real_call<CUstream, CUgraph*> real, CUstream stream, CUgraph* graph) {
  const CUresult result = real(stream, graph);
  std::ignore = attempt([&] {
    const std::lock_guard lock{the_captures().mutex};
    const auto found = the_captures().announcements.find(key_of(stream));
    if (found != the_captures().announcements.end() && !driver::is_capturing(stream)) {
      the_captures().announcements.erase(found);
    }
    return std::nullopt;
  });
  return result;
}

}  // namespace millpond::intercept
