#include "check/guarded_block.hpp"

#include "caller/stack_trace.hpp"

namespace millpond::checking {

std::string guarded_block::description() const {
  std::string text =
      "the block of " + std::to_string(bytes) + " bytes at " + address_text(pointer());
  if (allocated_at != nullptr) text += ", allocated" + at(allocated_at);
  if (freed_at != nullptr) return text + ", freed" + at(freed_at);
  return is_freed ? text : text + ", still live";
}

std::string at(const call_site* site) {
  return site != nullptr ? std::string{" at "}.append(site->text) : std::string{};
}

}  // namespace millpond::checking
