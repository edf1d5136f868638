#include <millpond/recording_adaptor.hpp>

#include <millpond/detail/framework.hpp>

#include "caller/call_site.hpp"
#include "record/recorder.hpp"

namespace millpond {
namespace {

// It is settled once, since a free must name the same device as its allocation.
int device_of(const detail::erased_resource& source) {
  if (source.access() == memory_access::host) return tracing::no_device;
  if (const std::optional<device_id> own = source.device()) return own->value();
  const bool is_on_a_device =
      source.access() == memory_access::device && !detail::is_shut_down() && device_count() != 0;
  return is_on_a_device ? current_device().value() : tracing::no_device;
}

class recording final : public detail::recording_core {
 public:
  recording(const detail::shared_resource& source, const std::string& name,
            const recording_options& options)
      : recording_core{source},
        pool_{detail::pool_under(detail::wrap<memory_access::device>(source))},
        device_{device_of(*source)},
        sites_{options.sites},
        trace_{tracing::recorder::of_file(name, options.flight_events, false)} {}

  void* allocate(detail::route way, std::size_t bytes, std::size_t alignment) override {
    return trace_->allocation(
        way.stream(), bytes, capture_site(sites_),
        [&] { return way.allocate(*upstream(), bytes, alignment); }, [&] { return origin(); });
  }

  void deallocate(detail::route way, void* pointer, std::size_t bytes,
                  std::size_t alignment) noexcept override {
    trace_->free(way.stream().value_or(stream_ref::legacy()), pointer, bytes, origin());
    way.deallocate(*upstream(), pointer, bytes, alignment);
  }

  void flush() noexcept override { trace_->flush(); }
  [[nodiscard]] const std::string& file() const noexcept override { return trace_->path(); }

 private:
  [[nodiscard]] tracing::block_origin origin() const noexcept {
    return {device_,
            pool_ != nullptr ? detail::pool_access::held_lately(*pool_) : tracing::unknown_held};
  }

  const device_pool* pool_;
  int device_;
  call_sites sites_;
  std::shared_ptr<tracing::recorder> trace_;
};

}  // namespace

std::shared_ptr<detail::recording_core> detail::recording_core::make(
    const shared_resource& upstream, const std::string& file, const recording_options& options) {
  return std::make_shared<recording>(upstream, file, options);
}

}  // namespace millpond
