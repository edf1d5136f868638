// Shows where a program's device memory goes, phase by phase and thread by thread.

#include <cstddef>
#include <exception>
#include <future>
#include <iostream>

#include <millpond/millpond.hpp>

namespace {

constexpr std::size_t mib = std::size_t{1} << 20;

// Stands for a library that takes its memory from the default resource.
void use_scratch(const millpond::stream& stream, std::size_t bytes) {
  millpond::default_resource memory;
  memory.deallocate(stream, memory.allocate(stream, bytes), bytes);
}

void run() {
  millpond::statistics_adaptor stats{millpond::get_default_resource()};
  const millpond::scoped_default_resource installed{stats};
  const millpond::stream stream;

  const millpond::statistics_scope job{stats, "whole job"};
  void* const model = stats.allocate(stream, 10 * mib);
  for (std::size_t step = 1; step <= 3; ++step) {
    const millpond::statistics_scope scope{stats, "step"};
    use_scratch(stream, step * 16 * mib);
  }

  // A scope of one thread is blind to what the others do meanwhile.
  const auto work = [&stats](const char* name, std::size_t bytes) {
    const millpond::statistics_scope scope{stats, name, millpond::counted_threads::own};
    use_scratch(millpond::stream{}, bytes);
  };
  auto loader = std::async(std::launch::async, work, "loader", 8 * mib);
  auto writer = std::async(std::launch::async, work, "writer", 2 * mib);
  loader.get();
  writer.get();

  // RMM's stack of counters works too.
  stats.push_counters();
  use_scratch(stream, 5 * mib);
  const auto [bytes, allocations] = stats.pop_counters();

  stats.deallocate(stream, model, 10 * mib);
  std::cout << stats.report() << "\nBetween push and pop: a peak of " << bytes.peak << " bytes in "
            << allocations.total << " allocation.\n";
}

}  // namespace

int main() try { run(); } catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
