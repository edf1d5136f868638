#include "resource.hpp"

#include <unordered_set>
#include <vector>

#include <millpond/caching_pool.hpp>
#include <millpond/device_pool.hpp>
#include <millpond/managed_resource.hpp>
#include <millpond/pinned_pool.hpp>

#include "streams.hpp"

namespace millpond::python {
namespace {

// Guarded by the GIL, and never destroyed.
struct directory {
  std::unordered_set<const resource*> living;
  std::vector<object_maker> makers;
};

directory& the_directory() {
  static auto* const made = new directory;
  return *made;
}

nb::object find_object(const shared_resource& held) {
  // Each copy of a pool's handle is erased anew.
  const bool is_pool = target_of<device_pool>(held) || target_of<pinned_pool>(held);
  for (const resource* each : the_directory().living) {
    if (each->held() != held && !(is_pool && held->equals(*each->held()))) continue;
    // A weak reference's callback can find an object that is being destroyed.
    if (Py_REFCNT(each->object().ptr()) > 0) return nb::borrow(each->object());
  }
  return {};
}

std::size_t to_alignment(nb::handle alignment) {
  const std::size_t value = to_unsigned(alignment, "an alignment");
  detail::check_alignment(value);
  return value;
}

nb::object describe(nb::handle object) {
  const resource& self = to_resource(object);
  nb::str text = nb::str{"<millpond.{}"}.format(object.type().attr("__name__"));
  if (self.upstream()) return nb::str{"{} over {!r}>"}.format(text, self.upstream());
  const std::optional<device_id> device = self.held()->device();
  return device ? nb::str{"{} on device {}>"}.format(text, device->value()) : text + nb::str{">"};
}

}  // namespace

resource::resource(nb::handle object, shared_resource held, nb::handle upstream,
                   std::shared_ptr<python_callbacks> callbacks)
    : object_{object},
      held_{std::move(held)},
      upstream_{nb::borrow(upstream)},
      callbacks_{std::move(callbacks)},
      frees_in_python_{(callbacks_ && callbacks_->on_deallocate) ||
                       (upstream && to_resource(upstream).frees_in_python())},
      // A caching pool frees its chunks when it dies.
      hides_upstream_{frees_in_python_ &&
                      (target_of<layered<caching_pool>::on_device>(held_) != nullptr ||
                       target_of<layered<caching_pool>::on_both>(held_) != nullptr)} {
  the_directory().living.insert(this);
}

resource::~resource() {
  the_directory().living.erase(this);
  without_gil([&] { held_.reset(); });
  if (callbacks_) std::exchange(*callbacks_, {});
}

bool resource::is_managed() const {
  return upstream_ ? to_resource(upstream_).is_managed()
                   : target_of<managed_resource>(held_) != nullptr;
}

std::size_t resource::size_of(nb::handle size) const { return to_size(size, held_->device()); }

int resource::traverse(visitproc visit, void* arg) const {
  if (!hides_upstream_) Py_VISIT(upstream_.ptr());
  if (callbacks_) {
    Py_VISIT(callbacks_->on_allocate.ptr());
    Py_VISIT(callbacks_->on_deallocate.ptr());
  }
  return 0;
}

void add_object_maker(object_maker maker) { the_directory().makers.push_back(maker); }

nb::object to_object(const shared_resource& held) {
  if (nb::object found = find_object(held)) return found;
  for (const object_maker make : the_directory().makers) {
    if (nb::object made = make(held)) return made;
  }
  return new_object<resource>(held);
}

const resource& to_resource(nb::handle object) {
  if (!nb::isinstance<resource>(object) || !nb::inst_ready(object)) {
    refuse_type(object, "a millpond.Resource is needed");
  }
  return *nb::inst_ptr<resource>(object);
}

any_resource<> escape(nb::handle object) {
  detail::erased_resource* const held = to_resource(object).held().get();
  return detail::wrap<memory_access::device>(shared_resource{share(object), held});
}

void bind_resource(nb::module_& module) {
  nb::class_<resource>(module, "Resource", nb::is_weak_referenceable(), collected<resource>(),
                       "A source of stream-ordered memory. Any thread may use it.")
      .def(
          "allocate",
          [](const resource& self, nb::handle size, nb::handle stream, nb::handle alignment) {
            const std::size_t bytes = self.size_of(size);
            const stream_ref queue = to_stream(stream);
            const std::size_t aligned = to_alignment(alignment);
            return address_of(
                without_gil([&] { return self.held()->allocate(queue, bytes, aligned); }));
          },
          "size"_a, "stream"_a = nb::none(), "alignment"_a = default_alignment,
          "The address of a block for the work queued on `stream` from now on.")
      .def(
          "deallocate",
          [](const resource& self, nb::handle pointer, nb::handle size, nb::handle stream,
             nb::handle alignment) {
            void* const block = to_pointer(pointer);
            const std::size_t bytes = self.size_of(size);
            const stream_ref queue = to_stream(stream);
            const std::size_t aligned = to_alignment(alignment);
            without_gil([&] { self.held()->deallocate(queue, block, bytes, aligned); });
          },
          "pointer"_a, "size"_a, "stream"_a = nb::none(), "alignment"_a = default_alignment,
          "Frees the block after the work queued on `stream` so far.")
      .def(
          "allocate_sync",
          [](const resource& self, nb::handle size, nb::handle alignment) {
            const std::size_t bytes = self.size_of(size);
            const std::size_t aligned = to_alignment(alignment);
            return address_of(
                without_gil([&] { return self.held()->allocate_sync(bytes, aligned); }));
          },
          "size"_a, "alignment"_a = default_alignment,
          "The address of a block that any stream may use at once.")
      .def(
          "deallocate_sync",
          [](const resource& self, nb::handle pointer, nb::handle size, nb::handle alignment) {
            void* const block = to_pointer(pointer);
            const std::size_t bytes = self.size_of(size);
            const std::size_t aligned = to_alignment(alignment);
            without_gil([&] { self.held()->deallocate_sync(block, bytes, aligned); });
          },
          "pointer"_a, "size"_a, "alignment"_a = default_alignment)
      .def_prop_ro("device", [](const resource& self) { return ordinal_of(self.held()->device()); })
      .def_prop_ro("host_accessible", &resource::is_host_accessible)
      .def(
          "__eq__",
          [](const resource& self, const resource& other) {
            return self.held()->equals(*other.held());
          },
          nb::is_operator())
      .def("__hash__",
           [](const resource& self) { return ordinal_of(self.held()->device()).value_or(-2); })
      .def("__repr__", describe);

  nb::class_<scope>(module, "Scope", nb::is_final(),
                    "Holds until `end()`, the end of its `with` block, or its own.")
      .def("end", &scope::end)
      .def("__enter__", [](nb::handle self) { return nb::borrow(self); })
      .def("__exit__", [](scope& self, const nb::args& /*error*/) { self.end(); });
}

}  // namespace millpond::python
