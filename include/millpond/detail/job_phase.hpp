#pragma once

#include <array>
#include <cstdint>
#include <string_view>

// What a recording and the readers of PyTorch's files must agree on.
namespace millpond::detail {

/// What a PyTorch job was doing when it asked for a block. `optimizer_state` is the part of an
/// optimizer that makes nothing else.
enum class job_phase : std::uint8_t {
  unknown,
  other,
  building,
  forward,
  backward,
  optimizer,
  optimizer_state
};

/// As a trace has them.
inline constexpr std::array<std::string_view, 7> job_phase_names{
    "", "other", "building", "forward", "backward", "optimizer", "optimizer state"};

/// How the annotation that PyTorch puts around an optimizer's step begins.
inline constexpr std::string_view optimizer_step_mark = "Optimizer.step#";

struct phase_sign {
  /// A part of the file's path, and the function's whole name. An empty one matches any.
  std::string_view path;
  std::string_view function;
  job_phase phase;
};

/// The first that matches a frame counts.
inline constexpr std::array<phase_sign, 20> phase_signs{{
    {"/torch/optim/", "_init_group", job_phase::optimizer_state},
    {"/torch/optim/", "load_state_dict", job_phase::optimizer_state},
    {"/torch/optim/", "", job_phase::optimizer},
    // Compiled graphs and custom functions have a `backward` of their own.
    {"", "backward", job_phase::backward},
    {"/torch/autograd/", "grad", job_phase::backward},
    {"/torch/autograd/", "_engine_run_backward", job_phase::backward},
    {"/fsdp/", "post_backward", job_phase::backward},
    {"/fsdp/", "_post_backward_hook", job_phase::backward},
    {"/torch/nn/modules/", "_call_impl", job_phase::forward},
    {"/torch/nn/modules/", "_apply", job_phase::building},
    {"/torch/nn/modules/", "__init__", job_phase::building},
    {"/torch/nn/parameter.py", "__deepcopy__", job_phase::building},
    {"/torch/distributed/", "parallelize_module", job_phase::building},
    {"/torch/distributed/", "fully_shard", job_phase::building},
    {"/torch/distributed/fsdp/", "__init__", job_phase::building},
    // FSDP gathers parameters in the middle of both passes.
    {"/fsdp/", "unshard", job_phase::building},
    {"/fsdp/", "_unshard", job_phase::building},
    {"/fsdp/", "wait_for_unshard", job_phase::building},
    {"", "from_pretrained", job_phase::building},
    // That one loads on threads of its own.
    {"/transformers/core_model_loading.py", "_materialize_copy", job_phase::building},
}};

/// What one frame of Python tells.
[[nodiscard]] constexpr job_phase phase_of_frame(std::string_view path, std::string_view function) {
  for (const phase_sign& sign : phase_signs) {
    const bool is_named = sign.function.empty() || sign.function == function;
    if (is_named && path.find(sign.path) != path.npos) return sign.phase;
  }
  return job_phase::unknown;
}

/// Adds the next frame outwards to what the inner ones tell. The innermost decides, since an
/// optimizer's step may run a closure with both passes.
[[nodiscard]] constexpr job_phase with_outer_frame(job_phase inner, job_phase outer) {
  const bool refines = inner == job_phase::optimizer && outer == job_phase::optimizer_state;
  return inner == job_phase::unknown || refines ? outer : inner;
}

}  // namespace millpond::detail
