#pragma once

// The rules for the GIL. Library code runs without it, and Python is entered only through `call`.

#include <nanobind/nanobind.h>
#include <unistd.h>

#include <memory>
#include <utility>

namespace millpond::python {

namespace nb = nanobind;

/// Python ends a thread that asks for the GIL during shutdown by unwinding its stack, which would
/// abort in the first frame that can't throw. Such a thread sleeps until the process ends instead.
template <class Function>
auto sleeping_at_shutdown(Function function) noexcept {
  try {
    return function();
  } catch (...) {
    for (;;) pause();
  }
}

/// False from the moment that modules are torn down, which is after the `atexit` functions.
inline bool interpreter_runs() noexcept { return Py_IsInitialized() != 0; }

class released_gil {
 public:
  released_gil() noexcept : state_{PyEval_SaveThread()} {}
  released_gil(const released_gil&) = delete;
  released_gil& operator=(const released_gil&) = delete;
  ~released_gil() {
    sleeping_at_shutdown([this] { PyEval_RestoreThread(state_); });
  }

 private:
  PyThreadState* state_;
};

template <class Function>
auto without_gil(Function function) {
  const released_gil released;
  return function();
}

/// For any thread. It is false, and holds nothing, once the interpreter no longer runs.
class held_gil {
 public:
  held_gil() noexcept : held_{interpreter_runs()} {
    if (held_) state_ = sleeping_at_shutdown(PyGILState_Ensure);
  }
  held_gil(const held_gil&) = delete;
  held_gil& operator=(const held_gil&) = delete;
  ~held_gil() {
    if (held_) sleeping_at_shutdown([this] { PyGILState_Release(state_); });
  }

  explicit operator bool() const noexcept { return held_; }

 private:
  bool held_;
  PyGILState_STATE state_{};
};

/// Gives up a reference, on any thread.
inline void drop(PyObject* object) noexcept {
  if (const held_gil gil{}) sleeping_at_shutdown([object] { Py_DECREF(object); });
}

/// A reference that C++ may copy and drop without the GIL. The garbage collector doesn't see it.
inline std::shared_ptr<PyObject> share(nb::handle object) { return {object.inc_ref().ptr(), drop}; }

template <class... Arguments>
nb::object call(nb::handle function, const Arguments&... arguments) {
  const nb::tuple packed = nb::make_tuple(arguments...);
  PyObject* const result =
      sleeping_at_shutdown([&] { return PyObject_CallObject(function.ptr(), packed.ptr()); });
  if (result == nullptr) throw nb::python_error{};
  return nb::steal(result);
}

/// A name from one of the package's Python modules.
inline nb::object package_name(const char* module, const char* name) {
  const nb::object loaded = nb::steal(PyImport_GetModule(nb::str{module}.ptr()));
  return (loaded ? loaded : nb::module_::import_(module)).attr(name);
}

/// An instance of a class of `millpond._records`.
template <class... Fields>
nb::object record(const char* name, const Fields&... fields) {
  return call(package_name("millpond._records", name), fields...);
}

/// Type slots that show the garbage collector what `Class::traverse` visits. There is no
/// `tp_clear`: these references never change, so every cycle has another link to break.
template <class Class>
nb::type_slots collected() {
  constexpr traverseproc traverse = [](PyObject* self, visitproc visit, void* arg) {
    Py_VISIT(Py_TYPE(self));
    return nb::inst_ready(self) ? nb::inst_ptr<Class>(self)->traverse(visit, arg) : 0;
  };
  static const PyType_Slot slots[] = {{Py_tp_traverse, reinterpret_cast<void*>(traverse)}, {}};
  return {slots};
}

}  // namespace millpond::python
