// Entry points for capture, graphs and user objects.

#include <algorithm>

#include "dispatch.hpp"
#include "transfer.hpp"

namespace millpond::simulator {
namespace {

graph& find_graph(call& sim, CUgraph handle) {
  return sim->find(sim->graphs, handle, "graph", CUDA_ERROR_INVALID_VALUE);
}

executable& find_executable(call& sim, CUgraphExec handle) {
  return sim->find(sim->executables, handle, "executable graph", CUDA_ERROR_INVALID_VALUE);
}

user_object_references& find_user_object(call& sim, CUuserObject handle) {
  return sim->find(sim->user_objects, handle, "user object", CUDA_ERROR_INVALID_VALUE);
}

bool all_joined(const graph& captured, std::set<std::size_t> joined) {
  for (const graph::node& node : captured.nodes) {
    joined.insert(node.dependencies.begin(), node.dependencies.end());
  }
  return joined.size() == captured.nodes.size();
}

CUresult exchange_capture_mode(call& sim, CUstreamCaptureMode* mode) {
  std::swap(*mode, sim.thread().capture_mode);
  return CUDA_SUCCESS;
}

CUresult stream_begin_capture(call& sim, CUstream handle, CUstreamCaptureMode mode) {
  stream& queue = sim.find_stream(handle);
  require(&queue != queue.home->legacy.get(), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  require(queue.capturing.owner == nullptr, CUDA_ERROR_ILLEGAL_STATE);
  const auto begun = std::make_shared<capture>();
  begun->id = ++sim->last_id;
  begun->mode = mode;
  begun->thread_id = sim.thread().id;
  begun->graph_handle = sim->new_handle<CUgraph>();
  begun->members = {&queue};
  sim->graphs.emplace(begun->graph_handle, graph{});
  sim->captures.push_back(begun);
  queue.capturing.owner = begun;
  return CUDA_SUCCESS;
}

CUresult stream_end_capture(call& sim, CUstream handle, CUgraph* captured) {
  *captured = nullptr;
  stream& queue = sim.find_stream(handle);
  const std::shared_ptr<capture> active = queue.capturing.owner;
  require(active != nullptr, CUDA_ERROR_ILLEGAL_STATE);
  if (active->members.front() != &queue) {
    active->invalidated = true;
    return CUDA_ERROR_STREAM_CAPTURE_UNMATCHED;
  }
  CUresult result = CUDA_SUCCESS;
  if (active->mode != CU_STREAM_CAPTURE_MODE_RELAXED && active->thread_id != sim.thread().id) {
    result = CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD;
  } else if (active->invalidated) {
    result = CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
  } else if (!all_joined(sim->graphs.at(active->graph_handle), queue.capturing.tails)) {
    result = CUDA_ERROR_STREAM_CAPTURE_UNJOINED;
  }
  sim->close(active);
  if (result == CUDA_SUCCESS) {
    *captured = active->graph_handle;
  } else {
    sim->graphs.erase(active->graph_handle);
  }
  return result;
}

CUresult stream_get_capture_info(call& sim, CUstream handle, CUstreamCaptureStatus* status,
                                 cuuint64_t* id, CUgraph* captured,
                                 const CUgraphNode** dependencies, std::size_t* dependency_count) {
  require(dependencies == nullptr && dependency_count == nullptr, CUDA_ERROR_NOT_SUPPORTED);
  const stream& queue = sim.find_stream(handle);
  for (const auto& active : sim->captures) {
    if (machine::blocked_by(queue, *active)) return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
  }
  const capture* const active = queue.capturing.owner.get();
  if (active == nullptr) {
    *status = CU_STREAM_CAPTURE_STATUS_NONE;
  } else if (active->invalidated) {
    *status = CU_STREAM_CAPTURE_STATUS_INVALIDATED;
    if (id != nullptr) *id = 0;
    if (captured != nullptr) *captured = nullptr;
  } else {
    *status = CU_STREAM_CAPTURE_STATUS_ACTIVE;
    if (id != nullptr) *id = active->id;
    if (captured != nullptr) *captured = active->graph_handle;
  }
  return CUDA_SUCCESS;
}

CUresult stream_is_capturing(call& sim, CUstream handle, CUstreamCaptureStatus* status) {
  return stream_get_capture_info(sim, handle, status, nullptr, nullptr, nullptr, nullptr);
}

void require_not_capturing(const machine& sim, CUgraph handle) {
  require(std::none_of(sim.captures.begin(), sim.captures.end(),
                       [&](const auto& active) { return active->graph_handle == handle; }),
          CUDA_ERROR_ILLEGAL_STATE);
}

CUresult graph_instantiate(call& sim, CUgraphExec* made, CUgraph handle,
                           unsigned long long /*flags*/) {
  const graph& source = find_graph(sim, handle);
  require_not_capturing(*sim, handle);
  *made = sim->new_handle<CUgraphExec>();
  sim->executables[*made].contents = source;
  return CUDA_SUCCESS;
}

/// Branches of the graph are not ordered with each other, so each node has a clock of its own.
std::vector<effect> replay(machine& sim, const graph& launched, stream& queue) {
  std::vector<effect> transfers;
  std::vector<vector_clock> clocks(launched.nodes.size(), queue.clock);
  for (std::size_t i = 0; i < clocks.size(); ++i) {
    const graph::node& node = launched.nodes[i];
    for (const std::size_t earlier : node.dependencies) sim.order.merge(clocks[i], clocks[earlier]);
    lane_id lane = no_lane;
    const stamp when = sim.order.tick(clocks[i], lane);
    sim.order.retire(lane);
    sim.check(node.work, *node.home, {when, queue.id}, clocks[i]);
    queue.clock.raise(when);
    if (effect transfer = plan_transfer(sim, node.work, false)) {
      transfers.push_back(std::move(transfer));
    }
  }
  return transfers;
}

CUresult graph_launch(call& sim, CUgraphExec handle, CUstream stream_handle) {
  executable& launched = find_executable(sim, handle);
  stream& queue = sim.find_stream(stream_handle);
  sim->forbid_during_capture(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, [&](const capture& active) {
    return &active == queue.capturing.owner.get();
  });
  sim->begin_operation(queue);
  // Launches of one executable never overlap.
  sim->queue_wait(queue, launched.last_launch);
  std::vector<effect> transfers = replay(*sim, launched.contents, queue);
  const auto& objects = launched.contents.user_objects;
  for (const auto& object : objects) sim->order.merge(object->launches, queue.clock);
  sim->queue_work(queue, [steps = std::move(transfers), kept_objects = objects,
                          kept_memory = launched.contents.memory] {
    for (const effect& step : steps) step();
  });
  launched.last_launch = queue.end();
  return CUDA_SUCCESS;
}

CUresult graph_destroy(call& sim, CUgraph handle) {
  find_graph(sim, handle);
  require_not_capturing(*sim, handle);
  sim->graphs.erase(handle);
  return CUDA_SUCCESS;
}

CUresult graph_exec_destroy(call& sim, CUgraphExec handle) {
  find_executable(sim, handle);
  sim->executables.erase(handle);
  return CUDA_SUCCESS;
}

CUresult user_object_create(call& sim, CUuserObject* handle, void* argument, CUhostFn destructor,
                            unsigned references, unsigned flags) {
  require(destructor != nullptr && references != 0 && flags == CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
  const auto release = [&state = *sim](user_object* gone) {
    state.order.learn(gone->launches);
    state.due_destructors.emplace_back(gone->destructor, gone->argument);
    --state.live_user_objects;
    delete gone;
  };
  ++sim->live_user_objects;
  *handle = sim->new_handle<CUuserObject>();
  sim->user_objects[*handle] = {{new user_object{destructor, argument, {}}, release}, references};
  return CUDA_SUCCESS;
}

CUresult user_object_release(call& sim, CUuserObject handle, unsigned count) {
  user_object_references& held = find_user_object(sim, handle);
  require(count != 0 && count <= held.count);
  held.count -= count;
  if (held.count == 0) sim->user_objects.erase(handle);
  return CUDA_SUCCESS;
}

CUresult graph_retain_user_object(call& sim, CUgraph graph_handle, CUuserObject handle,
                                  unsigned count, unsigned flags) {
  graph& holder = find_graph(sim, graph_handle);
  const user_object_references& held = find_user_object(sim, handle);
  const bool move = flags == CU_GRAPH_USER_OBJECT_MOVE;
  require(count != 0 && (move ? count <= held.count : flags == 0));
  holder.user_objects.push_back(held.object);
  return move ? user_object_release(sim, handle, count) : CUDA_SUCCESS;
}

}  // namespace

void add_graph_calls(entry_table& table) {
  add<exchange_capture_mode>(table, "cuThreadExchangeStreamCaptureMode");
  add<stream_begin_capture>(table, "cuStreamBeginCapture");
  add<stream_end_capture>(table, "cuStreamEndCapture");
  add<stream_get_capture_info>(table, "cuStreamGetCaptureInfo");
  add<stream_is_capturing>(table, "cuStreamIsCapturing");
  add<graph_instantiate>(table, "cuGraphInstantiateWithFlags");
  add<graph_launch>(table, "cuGraphLaunch");
  add<graph_destroy>(table, "cuGraphDestroy");
  add<graph_exec_destroy>(table, "cuGraphExecDestroy");
  add<user_object_create>(table, "cuUserObjectCreate");
  add<user_object_release>(table, "cuUserObjectRelease");
  add<graph_retain_user_object>(table, "cuGraphRetainUserObject");
}

}  // namespace millpond::simulator
