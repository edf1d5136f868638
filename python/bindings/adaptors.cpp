// The adaptors, and the resource that is made of Python functions.

#include <millpond/callback_resource.hpp>
#include <millpond/limit_adaptor.hpp>
#include <millpond/out_of_memory_adaptor.hpp>
#include <millpond/prefetch_adaptor.hpp>
#include <millpond/tracking_adaptor.hpp>

#include "errors.hpp"
#include "resource.hpp"

namespace millpond::python {
namespace {

using shared_callbacks = std::shared_ptr<python_callbacks>;

/// A callback's `MemoryError`, in the form that pools and adaptors recover from.
class python_refusal : public std::bad_alloc {
 public:
  explicit python_refusal(const char* message) : message_{message} {}
  [[nodiscard]] const char* what() const noexcept override { return message_.what(); }

 private:
  std::runtime_error message_;
};

std::optional<std::uintptr_t> handle_of(std::optional<stream_ref> stream) {
  return stream ? std::optional{address_of(stream->get())} : std::nullopt;
}

// With no traceback, which would have to be formatted at every failure.
std::string summary_of(const nb::python_error& error) { return nb::repr(error.value()).c_str(); }

bool ask_to_retry(const python_callbacks& callbacks, const failed_request& request) {
  const held_gil gil;
  if (!gil || !callbacks.on_allocate) return false;
  const nb::object answer =
      call(callbacks.on_allocate,
           record("FailedRequest", request.bytes, request.alignment, handle_of(request.stream),
                  request.failures, to_memory_error(request.error)));
  const int truth = PyObject_IsTrue(answer.ptr());
  if (truth < 0) throw nb::python_error{};
  return truth != 0;
}

void* ask_for_block(const python_callbacks& callbacks, stream_ref stream, std::size_t bytes) {
  const held_gil gil;
  if (!gil || !callbacks.on_allocate) throw python_refusal{"the Python callback is gone"};
  try {
    const nb::object answer = call(callbacks.on_allocate, bytes, address_of(stream.get()));
    return answer.is_none() ? nullptr : to_pointer(answer);
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_MemoryError)) throw;
    throw python_refusal{summary_of(error).c_str()};
  }
}

void give_block_back(const python_callbacks& callbacks, stream_ref stream, void* pointer,
                     std::size_t bytes) {
  const held_gil gil;
  if (!gil || !callbacks.on_deallocate) return;
  // A free may be part of the unwinding for another exception.
  const nb::error_scope pending;
  try {
    call(callbacks.on_deallocate, address_of(pointer), bytes, address_of(stream.get()));
  } catch (const nb::python_error& error) {
    throw std::runtime_error{"the deallocate callback raised " + summary_of(error)};
  }
}

template <memory_access Access>
shared_resource make_callback_resource(const shared_callbacks& callbacks,
                                       std::optional<device_id> device) {
  return erase([&] {
    return callback_resource<Access>{
        [callbacks](stream_ref stream, std::size_t bytes) {
          return ask_for_block(*callbacks, stream, bytes);
        },
        [callbacks](stream_ref stream, void* pointer, std::size_t bytes) {
          give_block_back(*callbacks, stream, pointer, bytes);
        },
        device};
  });
}

void bind_callers(nb::module_& module) {
  bind_layered<callback_resource>(module, "CallbackResource", "A resource made of two functions.")
      .def(
          "__init__",
          [](blank<layered<callback_resource>> self, nb::handle allocate, nb::handle deallocate,
             nb::handle device, bool host_accessible) {
            require_callable(allocate, "allocate");
            require_callable(deallocate, "deallocate");
            const auto callbacks = std::make_shared<python_callbacks>(
                python_callbacks{nb::borrow(allocate), nb::borrow(deallocate)});
            const auto make = host_accessible
                                  ? make_callback_resource<memory_access::host_and_device>
                                  : make_callback_resource<memory_access::device>;
            construct(self, make(callbacks, to_optional_device(device)), nb::handle{}, callbacks);
          },
          "allocate"_a, "deallocate"_a, nb::kw_only(), "device"_a = nb::none(),
          "host_accessible"_a = false);

  using retrier = layered<out_of_memory_adaptor>;
  bind_layered<out_of_memory_adaptor>(
      module, "OutOfMemoryAdaptor",
      "Calls `callback(request)` when the upstream has no memory, and tries again if it says so.")
      .def(
          "__init__",
          [](blank<retrier> self, nb::handle upstream, nb::handle callback) {
            require_callable(callback, "the callback");
            const auto callbacks =
                std::make_shared<python_callbacks>(python_callbacks{nb::borrow(callback), {}});
            const out_of_memory_callback ask = [callbacks](const failed_request& request) {
              return ask_to_retry(*callbacks, request);
            };
            construct(self, retrier::over(to_resource(upstream), ask), upstream, callbacks);
          },
          "upstream"_a, "callback"_a);
}

template <class Adaptor>
std::size_t live_bytes_of(const Adaptor& self) {
  return self.with([](auto& adaptor) { return adaptor.live_bytes(); });
}

void bind_tracker(nb::module_& module) {
  using tracker = layered<tracking_adaptor>;
  bind_layered<tracking_adaptor>(module, "TrackingAdaptor",
                                 "Remembers each live block, to find leaks and bad frees.")
      .def(
          "__init__",
          [](blank<tracker> self, nb::handle upstream, bool stack_traces) {
            const tracking_options options{stack_traces};
            construct(self, tracker::over(to_resource(upstream), options), upstream);
          },
          "upstream"_a, nb::kw_only(), "stack_traces"_a = false)
      .def_prop_ro("live_bytes", live_bytes_of<tracker>)
      .def(
          "live_blocks",
          [](const tracker& self) {
            nb::list blocks;
            for (const live_block& each : self.with([](auto& own) { return own.live_blocks(); })) {
              nb::list stack;
              for (const std::string& frame : each.stack) stack.append(to_text(frame));
              blocks.append(record("LiveBlock", address_of(each.pointer), each.bytes,
                                   each.alignment, handle_of(each.stream), nb::tuple{stack}));
            }
            return blocks;
          },
          "The oldest first.")
      .def("report", [](const tracker& self) {
        return to_text(self.with([](auto& adaptor) { return adaptor.report(); }));
      });
}

}  // namespace

void bind_adaptors(nb::module_& module) {
  bind_callers(module);
  bind_tracker(module);

  using limiter = layered<limit_adaptor>;
  bind_layered<limit_adaptor>(module, "LimitAdaptor", "Caps the requested bytes of live blocks.")
      .def(
          "__init__",
          [](blank<limiter> self, nb::handle upstream, nb::handle limit) {
            const resource& source = to_resource(upstream);
            construct(self, limiter::over(source, source.size_of(limit)), upstream);
          },
          "upstream"_a, "limit"_a)
      .def_prop_ro(
          "limit",
          [](const limiter& self) { return self.with([](auto& own) { return own.limit(); }); })
      .def_prop_ro("live_bytes", live_bytes_of<limiter>);

  using prefetcher = layered<prefetch_adaptor>;
  bind_layered<prefetch_adaptor>(module, "PrefetchAdaptor",
                                 "Moves each new block of managed memory to its stream's device.")
      .def(
          "__init__",
          [](blank<prefetcher> self, nb::handle upstream) {
            construct(self, prefetcher::over(to_resource(upstream)), upstream);
          },
          "upstream"_a);
}

}  // namespace millpond::python
