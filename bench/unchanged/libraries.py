"""Work in libraries, most with their own caches off. It takes turns as program.cu does.

Each line of input starts a turn.
"""

import os
import sys
import time
from collections.abc import Callable
from importlib import import_module

Round = Callable[[int], float]
ROUNDS, COUNT = 20, 1_000_000


def cupy() -> Round:
    library = import_module("cupy")
    library.cuda.set_allocator(None)
    return lambda index: float(library.sort(library.arange(COUNT + index) * 7919 % 1009)[-9:].sum())


def numba() -> Round:
    cuda, numpy = import_module("numba.cuda"), import_module("numpy")
    values = numpy.arange(COUNT, dtype=numpy.float32)

    def copy_twice(index: int) -> float:
        other = cuda.device_array_like(values)
        other.copy_to_device(cuda.to_device(values))
        return float(other[index])

    return copy_twice


def _train() -> Round:
    torch = import_module("torch")
    torch.manual_seed(1)
    layers = torch.nn.Linear(512, 2048), torch.nn.ReLU(), torch.nn.Linear(2048, 512)
    model = torch.nn.Sequential(*layers).cuda()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step(index: int) -> float:
        loss = model(torch.randn(2048 + index, 512, device="cuda")).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return float(loss.item())

    return step


def torch_cached() -> Round:
    return _train()


def torch_uncached() -> Round:
    os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    return _train()


def torch_async() -> Round:
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "backend:cudaMallocAsync"
    return _train()


def torchvision() -> Round:
    os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    torch = import_module("torch")
    torch.manual_seed(1)
    torch.set_grad_enabled(False)
    model = import_module("torchvision.models").resnet18().cuda().eval()
    images = torch.randn(8, 3, 224, 224, device="cuda")
    return lambda index: float(model(images + index).sum())


def _count_in_jax() -> Round:
    numpy = import_module("jax.numpy")
    return lambda index: float(((numpy.arange(COUNT) + index) % 1009).sum())


def jax_cached() -> Round:
    os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.05"
    return _count_in_jax()


def jax_uncached() -> Round:
    os.environ.update(XLA_PYTHON_CLIENT_ALLOCATOR="platform", XLA_PYTHON_CLIENT_PREALLOCATE="false")
    return _count_in_jax()


def jax_async() -> Round:
    os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"] = "cuda_async"
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    return _count_in_jax()


def _count_in_tensorflow() -> Round:
    library = import_module("tensorflow")
    library.config.set_soft_device_placement(False)

    def count(index: int) -> float:
        with library.device("GPU:0"):
            values = library.cumsum(library.ones(COUNT + index, library.float64))
            return float(library.reduce_sum(values * values - values * (values - 1)))

    return count


def tensorflow_cached() -> Round:
    os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] = "true"
    return _count_in_tensorflow()


def tensorflow_uncached() -> Round:
    os.environ["TF_GPU_ALLOCATOR"] = "cuda_malloc"
    return _count_in_tensorflow()


def tensorflow_async() -> Round:
    os.environ["TF_GPU_ALLOCATOR"] = "cuda_malloc_async"
    os.environ["TF_CUDA_MALLOC_ASYNC_SUPPORTED_PREALLOC"] = "0"
    return _count_in_tensorflow()


def cudf() -> Round:
    library, numpy = import_module("cudf"), import_module("numpy")
    values = numpy.arange(COUNT)
    table = library.DataFrame({"key": values * 7919 % 1009, "value": values})

    def join_sums(index: int) -> float:
        sums = table[index:].groupby("key", as_index=False).sum()
        return float(table.merge(sums, on="key")["value_y"].sum())

    return join_sums


def xgboost() -> Round:
    library, numpy = import_module("xgboost"), import_module("numpy")
    rows = numpy.random.default_rng(1).random((20_000, 20), dtype=numpy.float32)

    def train(index: int) -> float:
        table = library.DMatrix(rows[index:], rows[index:].sum(axis=1), nthread=1)
        model = library.train({"device": "cuda", "nthread": 1}, table, num_boost_round=3)
        return float(model.predict(table).sum())

    return train


LIBRARIES = {
    each.__name__: each
    for each in (
        *(cupy, numba, xgboost, cudf),
        *(torch_cached, torch_uncached, torch_async, torchvision),
        *(jax_cached, jax_uncached, jax_async),
        *(tensorflow_cached, tensorflow_uncached, tensorflow_async),
    )
}


def main() -> None:
    name = sys.argv[1]
    work = LIBRARIES[name]()
    work(0)
    print(flush=True)
    for _ in sys.stdin:
        start = time.perf_counter()
        result = sum(work(index) for index in range(ROUNDS))
        spent = (time.perf_counter() - start) / ROUNDS * 1e6
        print(f"{name}\t{spent:.2f}\t{result!r}\n", flush=True)


if __name__ == "__main__":
    main()
