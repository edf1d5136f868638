#include "record/recording_layer.hpp"

#include <stdexcept>
#include <utility>

#include "record/recorder.hpp"

namespace millpond {
namespace {

class recording_layer final : public outer_layer {
 public:
  recording_layer(std::unique_ptr<pool_layer> below, const pool& core,
                  std::shared_ptr<tracing::recorder> trace) noexcept
      : outer_layer{std::move(below)}, core_{core}, trace_{std::move(trace)} {}
  ~recording_layer() override { trace_->end_of_use(); }

  void* allocate(const block_request& request) override {
    return trace_->allocation(
        request.way.stream(), request.bytes, request.site,
        [&] { return inner().allocate(request); }, [&] { return origin(); });
  }

  void deallocate(stream_ref stream, void* pointer, std::size_t bytes,
                  std::size_t alignment) noexcept override {
    trace_->free(stream, pointer, bytes, origin());
    inner().deallocate(stream, pointer, bytes, alignment);
  }

 private:
  [[nodiscard]] tracing::block_origin origin() const noexcept {
    return {core_.device()->value(), core_.held_lately()};
  }

  const pool& core_;
  std::shared_ptr<tracing::recorder> trace_;
};

}  // namespace

std::unique_ptr<pool_layer> make_recording_layer(std::unique_ptr<pool_layer> below,
                                                 const pool& core, const std::string& file,
                                                 std::size_t flight_events) try {
  return std::make_unique<recording_layer>(std::move(below), core,
                                           tracing::recorder::of_file(file, flight_events, true));
} catch (const std::invalid_argument& error) {
  throw std::invalid_argument{std::string{"MILLPOND_CONF: "} + error.what()};
}

}  // namespace millpond
