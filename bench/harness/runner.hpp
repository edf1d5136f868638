#pragma once

#include <initializer_list>
#include <string_view>

#include "harness/subject.hpp"

namespace millpond::bench {

/// One way to set up a library's allocator.
struct variant {
  std::string_view name;
  subject_factory make;
};

/// The `main` of a peer: `PROGRAM VARIANT JOB...`, where a job is a JSON object with a `kind`.
///
/// It prints one JSON object a line: `machine` once the device is up, then `started` and `figures`
/// for each job. After an `error` it exits. A job that outlasts its `timeout_seconds` ends the
/// process with SIGALRM.
int run_jobs(int argc, char** argv, std::initializer_list<variant> variants);

}  // namespace millpond::bench
