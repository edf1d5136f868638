// Every subcommand's flags are declared here, since CLI11 is slow to compile. What a subcommand
// does is in the file of its name.

#include <atomic>
#include <cstddef>
#include <exception>
#include <iostream>
#include <new>
#include <stdexcept>
#include <string>

#include <CLI/CLI.hpp>

#include <millpond/errors.hpp>
#include <millpond/version.hpp>

#include "console.hpp"
#include "info.hpp"
#include "replay.hpp"

namespace millpond::cli {
namespace {

// Set by the library's reports from calls that can't throw.
std::atomic<bool> fault_reported{false};

CLI::App* add_info(CLI::App& app, info_arguments& arguments) {
  CLI::App* command = app.add_subcommand("info", "Show the driver, the devices and the settings");
  command->add_flag("--json", arguments.json, "Print one JSON object");
  return command;
}

CLI::App* add_replay(CLI::App& app, replay_arguments& arguments) {
  CLI::App* command = app.add_subcommand("replay", "Run an allocation trace through the pool");
  const auto add_value = [command](const char* flag, const char* kind, auto& value,
                                   const char* help) {
    const auto store = [&value](const std::string& text) { value = text; };
    return command->add_option_function<std::string>(flag, store, help)->type_name(kind);
  };
  add_value("TRACE", "FILE", arguments.trace, "RMM's CSV log, or - for standard input")->required();
  add_value("--limit", "SIZE", arguments.limit,
            "The most that the pool may hold: 8GiB, 500MB, or 80% of the device");
  add_value("--passes", "N", arguments.passes, "Play the trace N times through one pool (1)");
  add_value("--simulate", "SIZE", arguments.simulate,
            "Use a simulated device of this size, and check stream order; needs no GPU");
  add_value("--lag", "N", arguments.lag, "Keep each simulated stream N events behind the host (0)");
  command->add_flag("--json", arguments.json, "Print one JSON object");
  return command;
}

// The Python package's command handles these itself, and starts this program for the others.
void add_python_only(CLI::App& app, const std::string& name, const std::string& help) {
  CLI::App* command = app.add_subcommand(name, help + " (needs the Python package)");
  command->preparse_callback([name](std::size_t /*remaining*/) {
    throw std::invalid_argument{name +
                                " is part of the Python package: run `pip install .` in millpond's "
                                "source, then `python -m millpond " +
                                name + "`"};
  });
}

exit_code run(int argc, char** argv) {
  CLI::App app{"A GPU memory manager.", "millpond"};
  app.set_version_flag("--version", "millpond " MILLPOND_VERSION_STRING);
  app.footer("Exit codes: 0 success, 1 out of memory, 2 bad input or no GPU, 3 any other fault.");
  app.require_subcommand(0, 1);

  info_arguments info;
  const CLI::App* const info_command = add_info(app, info);
  replay_arguments replay;
  const CLI::App* const replay_command = add_replay(app, replay);
  add_python_only(app, "run", "Run an unchanged Python program on millpond");
  add_python_only(app, "build-torch", "Compile the allocator for PyTorch ahead of time");

  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    app.exit(request);
    return exit_code::success;
  } catch (const CLI::ParseError& error) {
    throw std::invalid_argument{std::string{error.what()} + " (see --help)"};
  }
  if (info_command->parsed()) return run_info(info);
  if (replay_command->parsed()) return run_replay(replay);
  std::cerr << app.help();
  return exit_code::bad_input;
}

exit_code run_and_report(int argc, char** argv) {
  try {
    set_error_handler([](const error_report& report) {
      fault_reported = true;
      print_error(report.message);
    });
    const exit_code code = run(argc, argv);
    if (!std::cout.flush()) throw std::runtime_error{"can't write to standard output"};
    return fault_reported ? exit_code::fault : code;
  } catch (const std::invalid_argument& error) {
    print_error(error.what());
    return exit_code::bad_input;
  } catch (const out_of_memory& error) {
    print_error(error.what());
    return exit_code::out_of_memory;
  } catch (const std::bad_alloc&) {
    print_error("the host has no memory left");
  } catch (const std::exception& error) {
    print_error(error.what());
  }
  return exit_code::fault;
}

}  // namespace
}  // namespace millpond::cli

int main(int argc, char** argv) {
  return static_cast<int>(millpond::cli::run_and_report(argc, argv));
}
