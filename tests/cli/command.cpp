#include "cli/command.hpp"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <string_view>
#include <system_error>

namespace millpond::cli {
namespace {

std::string read_file(const std::string& path) {
  std::ostringstream text;
  text << std::ifstream{path}.rdbuf();
  return text.str();
}

std::vector<char*> null_terminated(std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (std::string& text : strings) pointers.push_back(text.data());
  pointers.push_back(nullptr);
  return pointers;
}

}  // namespace

scratch_folder::scratch_folder()
    : path_{std::filesystem::temp_directory_path() / "millpond-XXXXXX"} {
  if (mkdtemp(path_.data()) == nullptr) throw std::system_error{errno, std::generic_category()};
}

scratch_folder::~scratch_folder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

std::string scratch_folder::write(const std::string& name, const std::string& text) const {
  std::string path = path_ + '/' + name;
  std::ofstream{path, std::ios::binary} << text;
  return path;
}

command_result run_command(std::vector<std::string> arguments, const std::string& input,
                           std::vector<std::string> variables) {
  arguments.insert(arguments.begin(), MILLPOND_COMMAND);
  variables.emplace_back("CUDA_VISIBLE_DEVICES=");
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view variable = *entry;
    if (!variable.starts_with("MILLPOND_") && !variable.starts_with("CUDA_VISIBLE_DEVICES=")) {
      variables.emplace_back(variable);
    }
  }

  const scratch_folder folder;
  const std::string in = folder.write("in", input);
  const std::string out = folder.write("out", "");
  const std::string err = folder.write("err", "");
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_addopen(&files, STDIN_FILENO, in.c_str(), O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&files, STDOUT_FILENO, out.c_str(), O_WRONLY, 0);
  posix_spawn_file_actions_addopen(&files, STDERR_FILENO, err.c_str(), O_WRONLY, 0);
  pid_t child = 0;
  const int error =
      posix_spawn(&child, MILLPOND_COMMAND, &files, nullptr, null_terminated(arguments).data(),
                  null_terminated(variables).data());
  posix_spawn_file_actions_destroy(&files);
  if (error != 0) throw std::system_error{error, std::generic_category(), MILLPOND_COMMAND};

  int status = 0;
  if (waitpid(child, &status, 0) != child) throw std::system_error{errno, std::generic_category()};
  return {WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status), read_file(out),
          read_file(err)};
}

std::string demo_trace() { return MILLPOND_DEMO_TRACE; }

}  // namespace millpond::cli
