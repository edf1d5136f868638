"""Tensors that cross to another process."""

import gc
import random
import re
import sys
import textwrap
import time
from pathlib import Path

import pytest
from torch_harness import (
    CHILD,
    GIB,
    MIB,
    MILLPOND,
    block,
    check,
    environment,
    needs_torch,
    run_command,
    scenario,
    values,
)

if __name__ == CHILD:
    import torch
    import torch.multiprocessing

HAND_OVERS, RECEIVERS = 1000, 8


def start_consumer(install, consume, starts=True):
    """Forks before CUDA starts. Returns the end of a pipe, and the process."""
    context = torch.multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()

    def main():
        ours.close()
        install()
        block(MIB, 0)
        consume(theirs)

    process = context.Process(target=main, daemon=True)
    process.start()
    theirs.close()
    if starts:
        install()
    return ours, process


@scenario(("millpond", "chunks", "native"), installs=True)
def test_shared_tensor_has_the_right_bytes_in_both_processes(install):
    def consume(pipe):
        tensor = pipe.recv()
        seen = values(tensor)
        tensor.fill_(9)
        torch.cuda.synchronize()
        del tensor
        pipe.send(seen)

    pipe, consumer = start_consumer(install, consume)
    blocks = [block(MIB, index) for index in range(5)]
    pipe.send(blocks[3][512:])
    assert pipe.recv() == (3, 3)
    assert [values(tensor) for tensor in blocks] == [(0, 0), (1, 1), (2, 2), (3, 9), (4, 4)]
    consumer.join()
    assert consumer.exitcode == 0


@scenario(("millpond", "native"), installs=True)
def test_receiver_sees_the_work_that_the_sender_had_queued(install):
    def consume(pipe):
        pipe.send("ready")
        pipe.send(values(pipe.recv()))

    pipe, consumer = start_consumer(install, consume)
    tensor = block(MIB, 1)
    pipe.recv()
    torch.cuda._sleep(1_000_000_000)
    pipe.send(tensor.fill_(2))
    assert pipe.recv() == (2, 2)
    consumer.join()


@scenario(("millpond", "chunks", "native"), installs=True)
def test_shared_tensor_outlives_the_senders_reference(install):
    def consume(pipe):
        tensor = pipe.recv()
        pipe.recv()
        seen = values(tensor)
        del tensor
        pipe.send(seen)

    pipe, consumer = start_consumer(install, consume)
    pipe.send(block(32 * MIB, 1))
    successor = block(32 * MIB, 2)
    torch.cuda.synchronize()
    pipe.send("overwritten")
    assert pipe.recv() == (1, 1)
    consumer.join()
    torch.cuda.ipc_collect()
    assert torch.cuda.memory_allocated() == len(successor)


@scenario(("millpond", "native"), installs=True)
def test_shared_tensor_of_a_mem_pool_outlives_the_senders_reference(install):
    def consume(pipe):
        tensor = pipe.recv()
        pipe.send("has it")
        pipe.recv()
        pipe.send(values(tensor))

    pipe, consumer = start_consumer(install, consume)
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        pipe.send(block(MIB, 1))
        pipe.recv()
        torch.cuda.ipc_collect()
        block(MIB, 2)
    torch.cuda.synchronize()
    pipe.send("overwritten")
    assert pipe.recv() == (1, 1)
    consumer.join()
    torch.cuda.ipc_collect()


@scenario(("millpond", "chunks"), installs=True)
def test_a_thousand_imports_take_addresses_in_proportion(install):
    def addresses():
        return int(re.search(r"VmSize:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10

    def consume(pipe):
        # The first small block reserves addresses for all the others.
        block(512, 0)
        before = addresses()
        tensors = pipe.recv()
        report = torch.stack([tensor[-1] for tensor in tensors]).tolist(), addresses() - before
        del tensors
        pipe.send(report)

    pipe, consumer = start_consumer(install, consume)
    marks = [index % 251 for index in range(1000)]
    tensors = [block(MIB, mark) for mark in marks]
    pipe.send(tensors)
    seen, growth = pipe.recv()
    assert seen == marks
    assert growth < 16 * GIB
    consumer.join()


@scenario(MILLPOND, installs=True)
def test_receiver_without_millpond_is_told_why(install):
    context = torch.multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()

    def consume():
        with pytest.raises(AssertionError, match="this process is not on it"):
            theirs.recv()

    consumer = context.Process(target=consume)
    consumer.start()
    install()
    kept = block(MIB, 1)
    ours.send(kept)
    consumer.join()
    assert consumer.exitcode == 0


@scenario(MILLPOND, installs=True)
def test_reduce_tensor_as_trainers_use_it_for_weights_that_sleep(install):
    def consume(pipe):
        for _ in range(2):
            rebuild, arguments = pipe.recv()
            # Servers put their own device there.
            weights = rebuild(*arguments[:6], 0, *arguments[7:])
            pipe.send(values(weights))
            pipe.recv()
            del weights
            pipe.send("dropped")

    pipe, consumer = start_consumer(install, consume)
    import millpond

    with millpond.region("weights"):
        weights = block(100 * MIB)
    for value in 1, 2:
        pipe.send(torch.multiprocessing.reductions.reduce_tensor(weights.fill_(value)))
        assert pipe.recv() == (value, value)
        with pytest.raises(RuntimeError, match="another process has imported"):
            millpond.sleep()
        pipe.send("drop")
        pipe.recv()
        millpond.sleep()
        millpond.wake()
    consumer.join()
    assert consumer.exitcode == 0


@scenario(MILLPOND, installs=True, timeout=90)
def test_hand_overs_to_receivers_that_are_killed_leak_nothing(install):
    def consume(pipe):
        pipe.send("ready")
        while True:
            tensor = pipe.recv()
            pipe.send("has it")
            pipe.recv()
            pipe.send(values(tensor))

    def footprint():
        gc.collect()
        torch.cuda.ipc_collect()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved(), len([*Path("/proc/self/fd").iterdir()])

    receivers = [start_consumer(install, consume, starts=False) for _ in range(RECEIVERS)]
    install()
    for pipe, _ in receivers:
        pipe.recv()
    dice = random.Random(14)
    fatal = {*dice.sample(range(1, HAND_OVERS - 1), RECEIVERS - 1), HAND_OVERS - 1}
    peak, early = 0, None
    for turn in range(HAND_OVERS):
        pipe, receiver = receivers[0]
        size, value = dice.choice([512, 64 << 10, MIB, 3 * MIB]), turn % 251
        pipe.send(block(size, value))
        if turn in fatal:
            # Half of them die in the middle of the import.
            time.sleep(dice.random() / 1000) if len(receivers) % 2 else pipe.recv()
            receiver.kill()
            receiver.join()
            receivers.pop(0)
            continue
        pipe.recv()
        torch.cuda.ipc_collect()
        block(size, 255)
        torch.cuda.synchronize()
        pipe.send("overwritten")
        assert pipe.recv() == (value, value)
        peak = max(peak, torch.cuda.memory_reserved())
        early = early or footprint()
    # Where the system can't watch a process, a killed importer's holds last two seconds.
    time.sleep(2.5)
    late = footprint()
    print(f"peak {peak}, early {early}, late {late}, live {torch.cuda.memory_allocated()}")
    assert peak <= 96 * MIB
    assert late[1] <= early[1]
    # PyTorch keeps a tensor that was sent and never arrived.
    assert torch.cuda.memory_allocated() <= RECEIVERS // 2 * 3 * MIB
    assert late[0] <= 64 * MIB


@needs_torch
def test_queue_and_arguments_of_a_spawned_process_behind_the_prefix(tmp_path):
    source = """
        import torch, torch.multiprocessing as mp

        def consume(_, argument, queue):
            assert torch.cuda.get_allocator_backend() == "millpond"
            argument += queue.get(timeout=30)
            torch.cuda.synchronize()

        if __name__ == "__main__":
            queue, total = mp.get_context("spawn").Queue(), torch.ones(1000, device="cuda")
            child = mp.spawn(consume, (total, queue), join=False)
            queue.put(torch.full((1000,), 2.0, device="cuda"))
            while not child.join():
                pass
            assert total.sum() == 3000
    """
    (tmp_path / "job.py").write_text(textwrap.dedent(source))
    command = [sys.executable, "-m", "millpond", "run", "job.py"]
    check(run_command(command, environment("millpond"), tmp_path, 90), tmp_path)


@scenario(MILLPOND)
def test_free_and_total_memory_are_within_the_limit():
    import millpond

    card = torch.cuda.mem_get_info()[1]
    millpond.install(limit="2GiB")
    kept = block(GIB)
    free, total = torch.cuda.mem_get_info()
    assert total == 2 * GIB < card
    assert 0.95 * GIB < free <= GIB
    cupy = pytest.importorskip("cupy")
    assert cupy.cuda.runtime.memGetInfo() == cupy.cuda.Device().mem_info == (free, total)
    assert len(block(free)) + len(kept) <= total
