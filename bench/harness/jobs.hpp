#pragma once

#include <exception>
#include <functional>

#include <nlohmann/json_fwd.hpp>

#include "harness/subject.hpp"

namespace millpond::bench {

/// Takes a job's figures. It is called before the job cleans up, and need not return.
using figure_sink = std::function<void(const nlohmann::json&)>;

/// Threads replace random blocks, each on its own stream. The job has `blocks` (for each thread),
/// `min_bytes`, `max_bytes`, `threads`, `pairs` and `pass_seconds` (both bound a pass), and
/// `fill_seconds`.
void run_churn(const nlohmann::json& job, subject_factory make, const figure_sink& report);

/// Plays the trace at `path` in `repeats` fresh allocators, or in as many as `seconds` allow,
/// and in one at least.
void run_trace(const nlohmann::json& job, subject_factory make, const figure_sink& report);

/// Plays the trace at `path` under a limit of `factor` x its peak live bytes + `slack_bytes`.
void run_limit(const nlohmann::json& job, subject_factory make, const figure_sink& report);

/// Reports the error and ends the process, from any thread. An allocator that has thrown is left
/// with live blocks, which would spoil the jobs after it.
[[noreturn]] void abandon(const std::exception& error);

}  // namespace millpond::bench
