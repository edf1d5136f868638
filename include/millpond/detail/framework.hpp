#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <millpond/any_resource.hpp>
#include <millpond/detail/export.hpp>
#include <millpond/detail/job_phase.hpp>
#include <millpond/detail/page_counters.hpp>
#include <millpond/device_pool.hpp>

// What a framework's plug-in needs of the pools and of CUDA. Each works under any current device.
namespace millpond::detail {

struct MILLPOND_EXPORT pool_access {
  /// Unlike `usage`, it takes constant time and asks the driver nothing.
  [[nodiscard]] static page_counters pages(const device_pool& pool);
  /// Takes no lock, so it may lag behind another thread.
  [[nodiscard]] static std::size_t held_lately(const device_pool& pool) noexcept;
  /// What one request could get. Pages that hold a live block don't count.
  [[nodiscard]] static std::size_t largest_request(const device_pool& pool);
  /// Like `trim`, but it never waits, so what queued work may still use stays.
  static void trim_at_once(const device_pool& pool, std::size_t keep);
  /// What is wrong with the pool's books, or nothing. No other call on it may be under way.
  [[nodiscard]] static std::string validate(const device_pool& pool);
  /// See `bind_stream`.
  static void bind(const device_pool& pool, stream_ref stream);
  [[nodiscard]] static bool is_checked(const device_pool& pool) noexcept;
};

/// The pool whose blocks the resource hands out, itself or through adaptors; else null. It lives
/// as long as the resource.
[[nodiscard]] MILLPOND_EXPORT device_pool* pool_under(const any_resource<>& resource) noexcept;

/// The default pools that exist. It makes none, and doesn't start the driver.
[[nodiscard]] MILLPOND_EXPORT std::vector<device_pool> existing_default_pools();

/// Unlike its handle, no other stream ever has a stream's id. Empty while it captures.
[[nodiscard]] MILLPOND_EXPORT std::optional<std::uint64_t> id_of_stream(device_id device,
                                                                        stream_ref stream);

/// Gives the streams that have this handle the rule of PyTorch's and CuPy's own allocators: what is
/// freed on one reaches no other until the context has been synchronised, and it takes only its own
/// or idle memory. The pool then synchronises before it fails, unless it knows of a capture.
///
/// Call it before each allocation. Where no pool can be seen under the resource, it applies to all
/// of the device's.
MILLPOND_EXPORT void bind_stream(const any_resource<>& resource, device_id device,
                                 stream_ref stream);

/// Waits for all work on the device, which ruins every capture on it. All memory that was freed in
/// its pools is then idle.
MILLPOND_EXPORT void synchronize_device(device_id device);

/// No pool synchronises the device of its own accord while the result lives.
[[nodiscard]] MILLPOND_EXPORT std::shared_ptr<void> announce_capture(device_id device);

/// Runs `body` unless a capture is announced or a blocking stream captures. Announcements wait for
/// it, and it must not allocate.
MILLPOND_EXPORT bool unless_capturing(device_id device, const std::function<void()>& body);

/// For a `body` that takes a lock: the error handler hears of this thread's faults only after it.
MILLPOND_EXPORT void with_faults_deferred(const std::function<void()>& body);

/// Works for mapped pages without peer access too. The stream is one of the current device.
MILLPOND_EXPORT void copy_between_devices(void* target, device_id target_device, const void* source,
                                          device_id source_device, std::size_t bytes,
                                          stream_ref stream);

/// A `cudaIpcMemHandle_t`, and a place in the memory that it opens.
struct shared_block {
  std::array<char, 64> handle{};
  std::size_t offset = 0;
};

/// Throws `std::invalid_argument`, naming the backend to use, for memory that legacy IPC refuses.
[[nodiscard]] MILLPOND_EXPORT shared_block share_block(device_id device, const void* pointer);

/// What an open `region_scope` says. It lives as long as the process.
struct region_choice {
  std::string name;
  bool keep = true;
};

/// Null where the calling thread's blocks go into no region.
[[nodiscard]] MILLPOND_EXPORT const region_choice* current_region() noexcept;

/// Throws as an allocation in the region would while it sleeps.
MILLPOND_EXPORT void require_awake(const region_choice& choice);

/// Has `release` free what a framework holds and no longer needs, before a request overflows. It is
/// called under no lock of a pool, never during a known capture, and until it is replaced.
MILLPOND_EXPORT void release_before_overflow(void (*release)());

/// Gives the calling thread's Python frames, the innermost first and joined by " < ", or nothing.
/// It is called under no lock of the library, with or without the GIL.
using python_site_source = std::string (*)();

/// For `call_sites::python`. The function must stay callable until the process ends.
MILLPOND_EXPORT void set_python_site_source(python_site_source source) noexcept;

/// Gives what the calling thread's Python frames tell. It is called as a site's source is.
using python_phase_source = job_phase (*)() noexcept;

MILLPOND_EXPORT void set_python_phase_source(python_phase_source source) noexcept;
/// Asks that source, and so may take the GIL.
[[nodiscard]] MILLPOND_EXPORT job_phase python_phase() noexcept;

/// What a framework knows of a request, for a recording.
struct request_origin {
  job_phase phase = job_phase::unknown;
  /// The autograd node that is running, if any.
  std::string node;
};

/// Fills in what isn't known yet of the calling thread's request.
using request_observer = void (*)(request_origin& origin);

/// While it lives, the thread's requests are recorded with this phase, and sites name this node.
class MILLPOND_EXPORT origin_scope {
 public:
  explicit origin_scope(request_origin origin) noexcept;
  origin_scope(const origin_scope&) = delete;
  origin_scope& operator=(const origin_scope&) = delete;
  ~origin_scope();

 private:
  request_origin origin_;
  const request_origin* outer_;
};

/// Whether any trace is being written.
[[nodiscard]] MILLPOND_EXPORT bool is_recording() noexcept;

/// Tells every trace that an optimizer's step has ended.
MILLPOND_EXPORT void note_optimizer_step();

/// Completes every trace as `exit` does, for a process that may end without it.
MILLPOND_EXPORT void end_recordings() noexcept;

}  // namespace millpond::detail
