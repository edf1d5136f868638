#pragma once

#include <millpond/stream_ref.hpp>

namespace millpond::test {

/// The null stream of a source file that is built with `--default-stream per-thread`.
[[nodiscard]] stream_ref null_stream_of_per_thread_source();

}  // namespace millpond::test
