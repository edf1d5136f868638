#include "caller/stack_trace.hpp"

#include <cxxabi.h>
#include <dlfcn.h>
#include <execinfo.h>
#include <link.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdint>
#include <cstdlib>
#include <memory>

#include "support/printable.hpp"

namespace millpond {
namespace {

std::string hexadecimal(std::uintptr_t number) {
  std::array<char, 2 + 2 * sizeof number> text{'0', 'x'};
  return {text.data(), std::to_chars(&text[2], text.data() + text.size(), number, 16).ptr};
}

}  // namespace

std::string demangled(const char* symbol) {
  const auto release = [](char* text) { std::free(text); };
  const std::unique_ptr<char, decltype(release)> name{
      abi::__cxa_demangle(symbol, nullptr, nullptr, nullptr)};
  // A C function named "f" is also the mangled form of the type float.
  return name && std::string_view{symbol}.starts_with("_Z") ? name.get() : symbol;
}

// Never inlined, so that there is exactly one frame of its own to drop.
[[gnu::noinline]] std::vector<const void*> capture_stack() {
  std::array<void*, 64> frames{};
  const int depth = backtrace(frames.data(), frames.size());
  return std::vector<const void*>(frames.begin() + std::min(depth, 1), frames.begin() + depth);
}

std::string describe_frame(const void* return_address) {
  // One byte back lies in the call itself, whose line is the one wanted.
  const void* const call = static_cast<const char*>(return_address) - 1;
  Dl_info found{};
  void* loaded = nullptr;
  if (dladdr1(call, &found, &loaded, RTLD_DL_LINKMAP) == 0 || found.dli_fname == nullptr) {
    return address_text(call);
  }
  const std::uintptr_t offset =
      reinterpret_cast<std::uintptr_t>(call) - static_cast<const link_map*>(loaded)->l_addr;
  std::string text = found.dli_sname != nullptr ? demangled(found.dli_sname) : "?";
  text.append(" (").append(found.dli_fname).append("+").append(hexadecimal(offset)).append(")");
  return printable(text);
}

std::string address_text(const void* address) {
  return hexadecimal(reinterpret_cast<std::uintptr_t>(address));
}

}  // namespace millpond
