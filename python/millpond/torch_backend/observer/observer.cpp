// What a recording notes of a PyTorch job. It is a library apart from the allocator, so that only
// a job that wants it compiles autograd's headers, or depends on them.

#include <string_view>

#include <ATen/record_function.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/function.h>

#include <millpond/detail/framework.hpp>

namespace millpond::torch {
namespace {

using detail::job_phase;

// An optimizer may step another.
thread_local int open_steps = 0;
thread_local int open_ranges = 0;

bool is_a_step(const at::RecordFunction& range) {
  return std::string_view{range.name()}.starts_with(detail::optimizer_step_mark);
}

std::unique_ptr<at::ObserverContext> begin_range(const at::RecordFunction& range) {
  ++open_ranges;
  if (is_a_step(range)) ++open_steps;
  return nullptr;
}

void end_range(const at::RecordFunction& range, at::ObserverContext* /*context*/) {
  // A range may end on another thread than it began on.
  if (open_ranges != 0) --open_ranges;
  if (!is_a_step(range) || open_steps == 0) return;
  if (--open_steps == 0) detail::note_optimizer_step();
}

job_phase phase_in_a_node() {
  // A checkpoint runs its forward pass again, and FSDP's hooks gather weights inside a range. Any
  // other node is spared the GIL.
  const bool may_be_forward = c10::GradMode::is_enabled();
  if (!may_be_forward && open_ranges == 0) return job_phase::backward;
  const job_phase found = detail::python_phase();
  const bool holds =
      found == job_phase::building || (may_be_forward && found == job_phase::forward);
  return holds ? found : job_phase::backward;
}

job_phase phase_outside_nodes() {
  const job_phase found = detail::python_phase();
  if (found != job_phase::unknown) return found;
  // An optimizer of another package has no frame in `torch.optim` that allocates.
  return open_steps != 0 ? job_phase::optimizer : job_phase::other;
}

void observe(detail::request_origin& origin) {
  const auto node = ::torch::autograd::get_current_node();
  if (node) {
    constexpr std::string_view home = "torch::autograd::";
    origin.node = node->name();
    if (origin.node.starts_with(home)) origin.node.erase(0, home.size());
  }
  if (origin.phase == job_phase::unknown) {
    origin.phase = node ? phase_in_a_node() : phase_outside_nodes();
  }
}

}  // namespace
}  // namespace millpond::torch

/// Begins to follow the optimizers' steps. Call it once.
extern "C" [[gnu::visibility("default")]] millpond::detail::request_observer
millpond_torch_observer() noexcept {
  using millpond::torch::begin_range, millpond::torch::end_range;
  at::addGlobalCallback(
      at::RecordFunctionCallback{begin_range, end_range}.scopes({at::RecordScope::USER_SCOPE}));
  return millpond::torch::observe;
}
