#include "report.hpp"

#include <iostream>
#include <stdexcept>

#include <nlohmann/json.hpp>

#include "flags.hpp"
#include "output_file.hpp"
#include "page.hpp"
#include "perfetto.hpp"
#include "report_json.hpp"
#include "report_text.hpp"

namespace millpond::cli {
namespace {

void plan_output(std::optional<output_file>& output, const std::string& flag,
                 const std::optional<std::string>& path, const trace_file& input) {
  if (!path) return;
  if (path->empty() || *path == "-") throw std::invalid_argument{flag + " needs a file's name"};
  if (input.is_at(*path)) {
    throw std::invalid_argument{flag + ": " + *path + " is the trace itself; choose another name"};
  }
  output.emplace(flag, *path);
}

}  // namespace

exit_code run_report(const report_arguments& arguments) {
  constexpr std::uint64_t max_top = 1'000'000;
  const std::size_t top =
      read_count("--top", arguments.top.value_or(arguments.json ? "100" : "5"), 1, max_top);
  const trace_file file{arguments.source};
  std::optional<output_file> page;
  std::optional<output_file> tracks;
  plan_output(page, "--output", arguments.page, file);
  plan_output(tracks, "--perfetto", arguments.perfetto, file);
  if (page && tracks && page->target() == tracks->target()) {
    throw std::invalid_argument{"--output and --perfetto name the same file"};
  }

  const trace::summary summary = file.summarise(page || tracks);
  if (page) page->write(make_page(file.name(), summary));
  if (tracks) tracks->write(make_perfetto_tracks(summary));
  if (page) page->commit();
  if (tracks) tracks->commit();

  if (arguments.json) {
    std::cout << summary_json(file.name(), summary, {.rows = top}).dump(2) << '\n';
  } else {
    print_summary(file.name(), summary, top);
  }
  return exit_code::success;
}

}  // namespace millpond::cli
