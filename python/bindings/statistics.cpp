#include <millpond/statistics_adaptor.hpp>

#include "resource.hpp"

namespace millpond::python {
namespace {

using counting = layered<statistics_adaptor>;
using counter_pair = std::pair<counter, counter>;

nb::object to_record(const counter& count) {
  return record("Counter", count.value, count.peak, count.total);
}

nb::tuple to_records(const counter_pair& counts) {
  return nb::make_tuple(to_record(counts.first), to_record(counts.second));
}

nb::list to_records(const std::vector<scope_summary>& summaries) {
  nb::list rows;
  for (const scope_summary& each : summaries) {
    rows.append(record("ScopeSummary", to_text(each.name),
                       each.threads == counted_threads::own ? "own" : "all", each.runs,
                       to_record(each.bytes), to_record(each.allocations)));
  }
  return rows;
}

/// A `statistics_scope` whose figures outlast it.
class tally {
 public:
  tally(const std::string& name, nb::handle adaptor, bool own_thread)
      : adaptor_{nb::borrow(adaptor)} {
    const counted_threads threads = own_thread ? counted_threads::own : counted_threads::all;
    if (adaptor.is_none()) {
      open_ = without_gil([&] { return std::make_shared<statistics_scope>(name, threads); });
    } else {
      open_ = nb::cast<const counting&>(adaptor).with([&](auto& counted) {
        return std::make_shared<statistics_scope>(counted, name, threads);
      });
    }
  }
  tally(const tally&) = delete;
  tally& operator=(const tally&) = delete;
  ~tally() { end(); }

  [[nodiscard]] counter_pair read() const {
    // The copy keeps the scope open against an `end` on another thread.
    std::shared_ptr<statistics_scope> open = open_;
    if (!open) return last_;
    return without_gil([&] {
      const std::shared_ptr<statistics_scope> own = std::move(open);
      return counter_pair{own->get_bytes_counter(), own->get_allocations_counter()};
    });
  }

  void end() {
    last_ = read();
    if (auto open = std::move(open_)) without_gil([&] { open.reset(); });
    adaptor_.reset();
  }

 private:
  nb::object adaptor_;
  std::shared_ptr<statistics_scope> open_;
  counter_pair last_;
};

}  // namespace

void bind_statistics(nb::module_& module) {
  bind_layered<statistics_adaptor>(module, "StatisticsAdaptor",
                                   "Counts the bytes and allocations that pass through it.")
      .def(
          "__init__",
          [](blank<counting> self, nb::handle upstream) {
            construct(self, counting::over(to_resource(upstream)), upstream);
          },
          "upstream"_a)
      .def("get_bytes_counter",
           [](const counting& self) {
             return to_record(self.with([](auto& own) { return own.get_bytes_counter(); }));
           })
      .def("get_allocations_counter",
           [](const counting& self) {
             return to_record(self.with([](auto& own) { return own.get_allocations_counter(); }));
           })
      .def(
          "push_counters",
          [](const counting& self) {
            return to_records(self.with([](auto& own) { return own.push_counters(); }));
          },
          "Returns the top pair (bytes, allocations), and starts a fresh one above it.")
      .def(
          "pop_counters",
          [](const counting& self) {
            return to_records(self.with([](auto& own) { return own.pop_counters(); }));
          },
          "Returns the top pair, and folds it into the one below.")
      .def("scopes",
           [](const counting& self) {
             return to_records(self.with([](auto& own) { return own.scopes(); }));
           })
      .def("report", [](const counting& self) {
        return to_text(self.with([](auto& own) { return own.report(); }));
      });

  nb::class_<tally>(module, "_Tally", nb::is_final())
      .def(nb::init<const std::string&, nb::handle, bool>(), "name"_a, "adaptor"_a.none(),
           "own_thread"_a)
      .def("read", [](const tally& self) { return to_records(self.read()); })
      .def("end", &tally::end);
  module.def(
      "process_scopes", [] { return to_records(without_gil(process_scopes)); },
      "The named statistics() of the process so far, the highest peak of bytes first.");
  module.def(
      "process_report", [] { return to_text(without_gil(process_report)); },
      "process_scopes() as a table for people.");
}

}  // namespace millpond::python
