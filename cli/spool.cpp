#include "spool.hpp"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <string>
#include <system_error>

#include "output_file.hpp"

namespace millpond::cli {
namespace {

std::string temporary_folder() {
  const char* const chosen = std::getenv("TMPDIR");
  return chosen != nullptr && *chosen != '\0' ? chosen : "/tmp";
}

[[noreturn]] void fail_to_spool(int error) {
  throw std::system_error{error, std::generic_category(),
                          "can't keep the trace's events in " + temporary_folder() +
                              " (TMPDIR chooses another folder)"};
}

}  // namespace

spool::spool() {
  std::string path = temporary_folder() + "/millpond-XXXXXX";
  descriptor_ = mkstemp(path.data());
  if (descriptor_ < 0) fail_to_spool(errno);
  unlink(path.c_str());
}

spool::~spool() { close(descriptor_); }

void spool::append(std::span<const trace::operation> operations) {
  const std::string_view bytes{reinterpret_cast<const char*>(operations.data()),
                               operations.size_bytes()};
  if (const int error = write_all(descriptor_, bytes); error != 0) fail_to_spool(error);
  size_ += operations.size();
}

std::span<const trace::operation> spool::read(std::uint64_t first) {
  constexpr std::uint64_t batch_size = 4096;
  constexpr std::size_t width = sizeof(trace::operation);
  batch_.resize(std::min(batch_size, size_ - first));
  const ssize_t count =
      pread(descriptor_, batch_.data(), batch_.size() * width, static_cast<off_t>(first * width));
  if (count < static_cast<ssize_t>(width)) fail_to_spool(count < 0 ? errno : EIO);
  return {batch_.data(), static_cast<std::size_t>(count) / width};
}

}  // namespace millpond::cli
