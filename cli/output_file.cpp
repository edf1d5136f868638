#include "output_file.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <stdexcept>
#include <system_error>
#include <utility>

namespace millpond::cli {
namespace {

namespace fs = std::filesystem;

// Those of the file that is replaced, or else of a new one.
mode_t permissions_for(const fs::path& target) {
  struct stat old {};
  if (stat(target.c_str(), &old) == 0) return old.st_mode & 0777U;
  const mode_t mask = umask(0);
  umask(mask);
  return 0666U & ~mask;
}

}  // namespace

int write_all(int descriptor, std::string_view bytes) {
  // Past a limit on the size of files, the signal would leave no chance to clean up.
  std::signal(SIGXFSZ, SIG_IGN);
  while (!bytes.empty()) {
    const ssize_t count = ::write(descriptor, bytes.data(), bytes.size());
    if (count < 0 && errno != EINTR) return errno;
    if (count > 0) bytes.remove_prefix(static_cast<std::size_t>(count));
  }
  return 0;
}

output_file::output_file(const std::string& flag, std::string path) : path_{std::move(path)} {
  const auto refuse = [&](const std::string& reason) {
    throw std::invalid_argument{flag + ": can't write " + path_ + ": " + reason};
  };
  std::error_code error;
  const fs::file_status status = fs::status(path_, error);
  if (fs::is_directory(status)) refuse("it is a folder");
  direct_ = fs::is_other(status);
  target_ = direct_ ? fs::path{path_} : fs::weakly_canonical(fs::absolute(path_), error);
  if (error) refuse(error.message());
  if ((fs::exists(status) && access(target_.c_str(), W_OK) != 0) ||
      (!direct_ && access(target_.parent_path().c_str(), W_OK | X_OK) != 0)) {
    refuse(std::generic_category().message(errno));
  }
}

output_file::~output_file() {
  if (!draft_.empty()) unlink(draft_.c_str());
}

void output_file::write(std::string_view text) {
  std::string draft = target_.parent_path() / ".millpond-XXXXXX";
  const int descriptor = direct_ ? open(target_.c_str(), O_WRONLY) : mkstemp(draft.data());
  if (descriptor < 0) fail(errno);
  if (!direct_) {
    draft_ = draft;
    // Some file systems have no permissions to set.
    fchmod(descriptor, permissions_for(target_));
  }
  int error = write_all(descriptor, text);
  if (close(descriptor) != 0 && error == 0) error = errno;
  if (error != 0) fail(error);
}

void output_file::commit() {
  if (!direct_ && std::rename(draft_.c_str(), target_.c_str()) != 0) fail(errno);
  draft_.clear();
}

void output_file::fail(int error) const {
  throw std::system_error{error, std::generic_category(), "can't write " + path_};
}

}  // namespace millpond::cli
