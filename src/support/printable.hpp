#pragma once

#include <string>
#include <string_view>

namespace millpond {

/// Valid UTF-8 on one line that can't steer a terminal: control characters, marks that change the
/// direction of writing, and bytes that aren't UTF-8 become `\xNN`. A second call changes nothing.
[[nodiscard]] std::string printable(std::string_view text);

/// The start of `text`, printable and in quotes, for a message.
[[nodiscard]] std::string excerpt(std::string_view text);

}  // namespace millpond
