#include "trace_file.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <stdexcept>
#include <utility>

#include <millpond/size.hpp>

#include "console.hpp"
#include "flags.hpp"
#include "limit_search.hpp"
#include "trace/byte_input.hpp"
#include "trace/formats.hpp"
#include "trace/pytorch/history_reader.hpp"
#include "wording.hpp"

namespace millpond::cli {
namespace {

using file_status = struct stat;

// Empty for a pipe or a terminal.
std::optional<file_status> status_of_file(const std::string& path) {
  file_status status{};
  const int result = path == "-" ? fstat(STDIN_FILENO, &status) : stat(path.c_str(), &status);
  if (result != 0 || !S_ISREG(status.st_mode)) return std::nullopt;
  return status;
}

std::optional<std::size_t> least_limit_of(trace::history_reader& rows, int device) {
  prepare_limit_search();
  rows.rewind();
  spool operations;
  const auto keep = [&](int /*device*/, const trace::script& batch) {
    operations.append(batch.operations);
  };
  return search_limit(trace::read_script(rows, {device, true, {}, keep, true}), operations).limit;
}

}  // namespace

trace_file::trace_file(const trace_arguments& arguments)
    : path_{arguments.path}, device_{read_device(arguments.device)} {}

bool trace_file::is_at(const std::string& path) const {
  const auto own = status_of_file(path_);
  const auto other = status_of_file(path);
  return own && other && own->st_dev == other->st_dev && own->st_ino == other->st_ino;
}

void trace_file::read(
    const std::function<void(trace::row_source&, trace::progress_callback)>& reader) const {
  const auto status = status_of_file(path_);
  const auto size = status ? static_cast<std::uint64_t>(status->st_size) : 0;
  progress_line progress;
  try {
    std::ifstream file;
    const auto show = [&](std::uint64_t rows, std::uint64_t bytes) {
      progress.show("read " + (rows != 0 ? counted(rows, "row") : format_size(bytes)) +
                    (size != 0 ? ", " + percent(std::min(bytes, size), size) : ""));
    };
    reader(*trace::open_rows(trace::open_input(path_, file), show), show);
  } catch (const trace::trace_error& error) {
    throw std::invalid_argument{name() + ": " + error.what()};
  }
}

void trace_file::warn(const std::vector<std::string>& warnings) const {
  const std::string prefix = name() + ": ";
  for (const std::string& warning : warnings) print_warning(prefix + warning);
}

trace::script trace_file::read_script(bool repeat_failures,
                                      decltype(trace::script_options::sink) sink) const {
  trace::script script;
  read([&](trace::row_source& rows, trace::progress_callback progress) {
    script = trace::read_script(rows, {device_, repeat_failures, std::move(progress), sink, true});
  });
  if (script.pair_count == 0) script.warnings.emplace_back("it has no allocation to replay");
  warn(script.warnings);
  return script;
}

trace::summary trace_file::summarise(bool with_timeline) const {
  trace::summary summary;
  read([&](trace::row_source& rows, trace::progress_callback progress) {
    summary = trace::summarise(rows, {device_, with_timeline, std::move(progress)});
    if (summary.format == trace::file_format::snapshot && summary.end.when.event != 0 &&
        summary.device.id != trace::host_device) {
      summary.least_limit =
          least_limit_of(dynamic_cast<trace::history_reader&>(rows), summary.device.id);
    }
  });
  warn(summary.warnings);
  return summary;
}

}  // namespace millpond::cli
