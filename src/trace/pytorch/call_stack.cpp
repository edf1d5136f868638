#include "trace/pytorch/call_stack.hpp"

#include <algorithm>
#include <array>
#include <initializer_list>

#include "trace/limits.hpp"

namespace millpond::trace {
namespace {

using frame_owner = stack_frame::owner;
using word_list = std::initializer_list<std::string_view>;

bool has_any(std::string_view text, word_list parts) {
  return std::ranges::any_of(parts, [&](auto part) { return text.find(part) != text.npos; });
}

bool is_any(std::string_view text, std::span<const std::string_view> words) {
  return std::ranges::find(words, text) != words.end();
}

bool is_python_file(std::string_view path) {
  return path.ends_with(".py") || path.ends_with(".pyw") || path.ends_with(".ipynb") ||
         (path.starts_with("/<") && !has_any(path, {"<unknown>", "<invalid>", "<built-in>"}));
}

// A profile's paths begin at the module or package, so there these are known only by name.
constexpr auto framework_names = std::to_array<std::string_view>(
    {"asyncio", "concurrent", "contextlib.py", "copy.py", "functools.py", "importlib",
     "multiprocessing", "pickle.py", "runpy.py", "threading.py", "torch", "unittest"});
constexpr auto library_names = std::to_array<std::string_view>({"IPython",
                                                                "accelerate",
                                                                "bitsandbytes",
                                                                "click",
                                                                "deepspeed",
                                                                "diffusers",
                                                                "fire",
                                                                "flash_attn",
                                                                "hydra",
                                                                "ipykernel",
                                                                "lightning",
                                                                "lightning_fabric",
                                                                "lightning_utilities",
                                                                "megatron",
                                                                "peft",
                                                                "pytorch_lightning",
                                                                "ray",
                                                                "safetensors",
                                                                "sglang",
                                                                "timm",
                                                                "torch_geometric",
                                                                "torchaudio",
                                                                "torchrec",
                                                                "torchvision",
                                                                "tqdm",
                                                                "transformers",
                                                                "triton",
                                                                "trl",
                                                                "vllm"});

// `path` has a slash put before it, so an absolute one begins with two.
frame_owner owner_of(std::string_view path) {
  const std::string_view top = path.substr(1, path.find('/', 1) - 1);
  if (has_any(path, {"-packages/torch/", "/<frozen ", "/millpond/_", "/_millpond_startup/"}) ||
      path.ends_with("/millpond/__main__.py") || is_any(top, framework_names)) {
    return frame_owner::framework;
  }
  if (has_any(path,
              {"/site-packages/", "/dist-packages/", "/torchinductor_", "/<eval_with_key>"}) ||
      is_any(top, library_names)) {
    return frame_owner::library;
  }
  return has_any(path, {"/lib/python3", "/lib64/python3", "/pytorch/torch/"})
             ? frame_owner::framework
             : frame_owner::user;
}

// "torch::autograd::generated::MmBackward0::apply(...)" gives "MmBackward0".
std::string_view node_of(std::string_view function) {
  const std::size_t end = function.find("::apply(");
  if (!function.starts_with("torch::autograd::") || end == function.npos) return {};
  const std::string_view node = function.substr(0, end).substr(function.rfind("::", end - 1) + 2);
  return has_any(node, {"Backward", "AccumulateGrad"}) ? node : std::string_view{};
}

std::string join_frames(std::span<const stack_frame* const> frames, frame_owner owner,
                        std::size_t most) {
  std::string text;
  for (const stack_frame* frame : frames) {
    if (frame->of != owner) continue;
    text.append(text.empty() ? "" : " < ") += frame->text;
    if (--most == 0) break;
  }
  return text;
}

std::string site_of(std::span<const stack_frame* const> frames) {
  // As many as a recording has.
  constexpr std::size_t most = 4;
  const auto user = std::ranges::find(frames, frame_owner::user, &stack_frame::of);
  if (user != frames.end()) {
    std::string via = join_frames({frames.begin(), user}, frame_owner::library, 1);
    if (via.empty()) via = join_frames({frames.begin(), user}, frame_owner::autograd_node, 1);
    return join_frames(frames, frame_owner::user, most) + (via.empty() ? "" : " via " + via);
  }
  for (const frame_owner owner :
       {frame_owner::library, frame_owner::autograd_node, frame_owner::framework}) {
    if (std::string text = join_frames(frames, owner, most); !text.empty()) return text;
  }
  return {};
}

}  // namespace

stack_frame::stack_frame(std::string_view path, std::string_view function, std::uint64_t line) {
  function = function.substr(0, max_part_bytes);
  const std::string rooted =
      "/" + std::string{path.substr(path.size() - std::min(path.size(), max_part_bytes))};
  if (!is_python_file(rooted)) {
    text = node_of(function);
    if (!text.empty()) of = owner::autograd_node;
    // It adds up and reduces gradients between two nodes.
    if (function.starts_with("torch::autograd::Engine::evaluate_function(")) {
      text = "autograd's engine";
      of = owner::framework;
    }
    if (!text.empty() || function.starts_with("torch::autograd::Engine::")) phase = phase::backward;
    if (has_any(function, {"getCurrentCUDABlasHandle", "getNewWorkspace", "getNewCUDABlasLt"})) {
      phase = phase::other;
    }
    return;
  }
  of = owner_of(rooted);
  phase = detail::phase_of_frame(rooted, function);
  // In a package, where many files share a name, with its folder.
  std::size_t slash = rooted.rfind('/');
  if (of != owner::user && slash != 0) slash = rooted.rfind('/', slash - 1);
  text = std::string{function} + " (" + rooted.substr(slash + 1) + ':' + std::to_string(line) + ')';
}

stack_meaning interpret_stack(std::span<const stack_frame* const> frames) {
  stack_meaning result{site_of(frames)};
  for (const stack_frame* frame : frames) {
    result.phase = detail::with_outer_frame(result.phase, frame->phase);
  }
  if (result.phase == phase::unknown && !result.site.empty()) result.phase = phase::other;
  return result;
}

}  // namespace millpond::trace
