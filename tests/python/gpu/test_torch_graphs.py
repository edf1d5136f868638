"""CUDA graphs and private pools under PyTorch."""

import copy
import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest
from torch_harness import (
    BOTH,
    CHILD,
    GIB,
    MIB,
    MILLPOND,
    block,
    limit_to,
    reserved_when_emptied,
    scenario,
    values,
)

if __name__ == CHILD:
    import torch

# What the pages under a few small tensors may hold.
REMAINDER = 32 * MIB


def capture_increment(x, scratch_size, **options):
    """A graph that adds 1 to `x` through a scratch tensor, its output, and the scratch address."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, **options):
        scratch = block(scratch_size, 1)
        output = x + scratch[-len(x) :]
        address = scratch.data_ptr()
        del scratch
    return graph, output, address


def check_increments(graph, x, output):
    for value in (10, 20, 30):
        x.fill_(value)
        graph.replay()
        assert values(output) == (value + 1, value + 1)


def owns(segments, tensor):
    return any(0 <= tensor.data_ptr() - x["address"] < x["total_size"] for x in segments)


@scenario(MILLPOND, timeout=90)
def test_reduce_overhead_restores_checkpoints_where_graphs_branch():
    from torch._inductor.cudagraph_trees import get_container

    def root(x):
        return x + 1, x * 2

    def left(a, b):
        return a * b

    def right(a, b):
        return a - b

    compiled = {f: torch.compile(f, mode="reduce-overhead") for f in (root, left, right)}
    for step, branch in enumerate([left] * 3 + [right] * 3 + [left, right]):
        torch.compiler.cudagraph_mark_step_begin()
        x = torch.full((MIB,), float(step), device="cuda")
        a, b = compiled[root](x)
        result = compiled[branch](a, b)
        bystander = block(4 * MIB, 7)
        assert values(result) == values(branch(*root(x))), step
        assert (values(a), values(b)) == ((step + 1, step + 1), (2 * step, 2 * step))
        assert values(bystander) == (7, 7)
        del a, b, result
    manager = get_container(0).tree_manager
    assert manager.debug_checkpointing_counter > 0
    assert [len(node.children) for node in manager.get_roots()] == [2]


@scenario((*BOTH, "chunks"))
def test_replay_leaves_later_tensors_alone():
    x, stream = block(1024), torch.cuda.Stream()
    graph, output, _ = capture_increment(x, 4 * MIB, stream=stream)
    torch.cuda.empty_cache()
    later = [block(4 * MIB, 7) for _ in range(8)]
    with torch.cuda.stream(stream):
        later += [block(4 * MIB, 7) for _ in range(8)]
    torch.cuda.synchronize()
    check_increments(graph, x, output)
    assert {values(tensor) for tensor in later} == {(7, 7)}


@scenario()
def test_graphs_that_share_a_pool_share_their_scratch_memory():
    x = block(1024)
    first, middle, first_scratch = capture_increment(x, 256 * MIB)
    second, output, second_scratch = capture_increment(middle, 256 * MIB, pool=first.pool())
    assert first_scratch == second_scratch
    assert torch.cuda.memory_reserved() < 384 * MIB
    x.fill_(5)
    first.replay()
    second.replay()
    assert values(output) == (7, 7)

    del first
    assert reserved_when_emptied() >= 256 * MIB
    check_increments(second, middle, output)


@scenario()
def test_deleted_graph_gives_its_memory_back_but_not_its_output():
    x = block(1024)
    graph, output, _ = capture_increment(x, 256 * MIB)
    check_increments(graph, x, output)
    assert reserved_when_emptied() >= 256 * MIB
    del graph
    assert reserved_when_emptied() <= REMAINDER
    later = [block(1024, 7) for _ in range(8)]
    assert values(output) == (31, 31)
    del x, output, later
    assert reserved_when_emptied() <= REMAINDER


@scenario()
def test_deleted_graph_serves_a_request_under_a_limit_without_empty_cache():
    limit_to(GIB)
    x = block(1024)
    graph, output, _ = capture_increment(x, 768 * MIB)
    check_increments(graph, x, output)
    del graph, output
    assert values(block(768 * MIB, 2)[-MIB:]) == (2, 2)


@scenario()
def test_out_of_memory_in_a_capture_leaves_it_valid():
    limit_to(GIB)
    x, graph = block(1024), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with pytest.raises(torch.OutOfMemoryError):
            block(2 * GIB)
        output = x + 1
    check_increments(graph, x, output)


@scenario()
def test_capture_abandoned_by_out_of_memory_holds_nothing():
    limit_to(GIB)
    x = block(1024)

    def overdraw():
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            return [block(600 * MIB, 1) for _ in range(2)]

    with pytest.raises(torch.OutOfMemoryError):
        overdraw()
    assert reserved_when_emptied() <= REMAINDER
    graph, output, _ = capture_increment(x, 600 * MIB)
    check_increments(graph, x, output)


@scenario()
def test_side_stream_joins_a_capture_with_record_stream():
    x, graph, side = block(4 * MIB), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    older = block(4 * MIB)
    older.record_stream(side)
    with torch.cuda.graph(graph):
        del older
        main = torch.cuda.current_stream()
        shared = x + 1
        side.wait_stream(main)
        with torch.cuda.stream(side):
            torch.cuda._sleep(20_000_000)
            output = shared.clone()
        shared.record_stream(side)
        del shared
        successor = block(4 * MIB, 99)
        main.wait_stream(side)
    check_increments(graph, x, output)
    assert values(successor) == (99, 99)


@scenario()
def test_another_thread_allocates_outside_a_capture():
    x, graph, other = block(1024, 0), torch.cuda.CUDAGraph(), torch.cuda.Stream()

    def allocate():
        with torch.cuda.stream(other):
            block(128 * MIB)
            return block(64 * MIB, 7)

    with ThreadPoolExecutor(1) as thread:  # noqa: SIM117
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            outside = thread.submit(allocate).result()
            output = x + 1
    other.synchronize()
    check_increments(graph, x, output)
    assert values(outside) == (7, 7)
    private = torch.cuda.memory_snapshot(graph.pool())
    assert (owns(private, output), owns(private, outside)) == (True, False)


@scenario(MILLPOND, timeout=90)
def test_reduce_overhead_trains_as_eager_does():
    from torch._inductor.cudagraph_trees import get_container

    def loss(x, weights):
        return (x @ weights).tanh().sum()

    compiled = torch.compile(loss, mode="reduce-overhead", fullgraph=True)
    weights = torch.randn(32, 32, device="cuda", requires_grad=True)
    for _ in range(5):
        torch.compiler.cudagraph_mark_step_begin()
        x = torch.randn(16, 32, device="cuda")
        actual, expected = (
            torch.autograd.grad(f(x, weights), weights)[0].cpu() for f in (compiled, loss)
        )
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)
        with torch.no_grad():
            weights -= 0.01 * actual.cuda()
    assert list(get_container(0).tree_manager.get_roots())


@scenario()
def test_graphed_callables_train_as_eager_ones_do():
    nn = torch.nn
    eager = [nn.Sequential(nn.Linear(64, 64), nn.Tanh()).cuda() for _ in range(2)]
    samples = tuple((torch.randn(32, 64, device="cuda", requires_grad=True),) for _ in eager)
    graphed = torch.cuda.make_graphed_callables(tuple(copy.deepcopy(eager)), samples)
    for _ in range(3):
        x = torch.randn(32, 64, device="cuda", requires_grad=True)
        gradients = []
        for first, second in (graphed, eager):
            loss = second(first(x)).square().sum()
            inputs = [x, *first.parameters(), *second.parameters()]
            gradients.append([gradient.cpu() for gradient in torch.autograd.grad(loss, inputs)])
        torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


@scenario()
def test_mem_pool_keeps_its_memory_apart_until_it_is_deleted():
    block(1)
    pool = torch.cuda.MemPool()
    with ThreadPoolExecutor(1) as thread, torch.cuda.use_mem_pool(pool):
        inside = block(128 * MIB, 1)
        elsewhere = thread.submit(block, 16 * MIB).result()
    assert (owns(pool.snapshot(), inside), owns(pool.snapshot(), elsewhere)) == (True, False)
    assert torch.cuda.memory_allocated() == 144 * MIB
    assert pool.use_count() == 1

    address = inside.data_ptr()
    del inside, elsewhere
    assert not owns(pool.snapshot(), block(128 * MIB))
    with torch.cuda.use_mem_pool(pool):
        assert block(128 * MIB).data_ptr() == address
    del pool
    assert reserved_when_emptied() <= REMAINDER


@scenario()
def test_out_of_memory_in_a_mem_pool_leaves_it_usable():
    limit_to(GIB)
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        first = block(600 * MIB, 1)
        with pytest.raises(torch.OutOfMemoryError):
            block(600 * MIB)
        second = block(100 * MIB, 2)
    assert owns(pool.snapshot(), second)
    assert (values(first[-MIB:]), values(second[-MIB:])) == ((1, 1), (2, 2))
    del first, second


@scenario()
def test_mem_pool_takes_its_memory_from_a_users_allocator():
    driver = ctypes.CDLL("libcuda.so.1")
    pointer, size_t, c_int = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    given, returned = [], []

    @ctypes.CFUNCTYPE(pointer, size_t, c_int, pointer)
    def allocate(size, _device, _stream):
        address = pointer()
        driver.cuMemAlloc_v2(ctypes.byref(address), size_t(size))
        given.append(address.value)
        return address.value

    @ctypes.CFUNCTYPE(None, pointer, size_t, c_int, pointer)
    def free(address, _size, _device, _stream):
        returned.append(address)
        driver.cuMemFree_v2(pointer(address))

    block(1, 0)
    functions = (ctypes.cast(function, pointer).value for function in (allocate, free))
    allocator = torch._C._cuda_customAllocator(*functions)
    pool = torch.cuda.MemPool(allocator)
    with torch.cuda.use_mem_pool(pool):
        tensor = block(32 * MIB, 1)
    assert given == [tensor.data_ptr()]
    assert values(tensor) == (1, 1)
    del tensor, pool
    reserved_when_emptied()
    assert returned == given
