"""statistics(), over the process and over an adaptor."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import millpond
import pytest


def summary(name):
    return next(each for each in millpond.process_scopes() if each.name.endswith(name))


def test_figures_are_readable_during_and_after(pool):
    older = millpond.Buffer(50, resource=pool)
    with millpond.statistics() as counted:
        kept = millpond.Buffer(100, resource=pool)
        millpond.Buffer(1000, resource=millpond.CudaResource())
        assert (counted.current_bytes, counted.peak_bytes) == (100, 1100)
        del older
    del kept
    assert (counted.current_bytes, counted.peak_bytes, counted.total_bytes) == (50, 1100, 1100)
    allocations = counted.current_allocations, counted.peak_allocations, counted.total_allocations
    assert allocations == (0, 2, 2)
    assert "1.07 KiB" in repr(counted)


def test_one_object_nests():
    counted = millpond.statistics("nested")
    assert counted.peak_bytes == 0
    with counted:
        millpond.Buffer(100)
        with counted:
            millpond.Buffer(10)
            assert counted.total_bytes == 10
        assert counted.total_bytes == 110
    assert (counted.total_bytes, summary("nested").runs) == (110, 2)
    assert "nested" in millpond.process_report()


@pytest.mark.parametrize(("threads", "expected"), [("all", 110), ("own", 10)])
def test_other_threads_count_unless_left_out(threads, expected):
    with millpond.statistics(threads=threads) as counted, ThreadPoolExecutor() as workers:
        workers.submit(millpond.Buffer, 100).result()
        millpond.Buffer(10)
    assert counted.total_bytes == expected


def test_decorator_counts_each_thread_by_itself():
    counted, together = millpond.statistics(threads="own"), threading.Barrier(4, timeout=30)

    @counted
    def concurrent(size):
        together.wait()
        millpond.Buffer(size)
        together.wait()
        return counted.peak_bytes

    with ThreadPoolExecutor(4) as workers:
        assert list(workers.map(concurrent, [1, 2, 3, 4])) == [1, 2, 3, 4]
    row = summary("concurrent")
    assert (row.runs, row.threads, row.bytes) == (4, "own", millpond.Counter(0, 4, 10))


def test_decorator_spans_generators_coroutines_and_failures():
    counted = millpond.statistics()

    @counted
    def generate():
        yield millpond.Buffer(1).size
        yield millpond.Buffer(2).size

    @counted
    async def wait():
        await asyncio.sleep(0)
        return millpond.Buffer(4).size

    assert sum(generate()) == counted.total_bytes == 3
    assert asyncio.run(wait()) == counted.total_bytes == 4
    with pytest.raises(ZeroDivisionError):
        counted(lambda: millpond.Buffer(5).size / 0)()
    millpond.Buffer(6)
    assert counted.total_bytes == 5


def test_adaptor_narrows_what_is_counted(pool):
    adaptor = millpond.StatisticsAdaptor(pool)
    adaptor.push_counters()
    with millpond.statistics("step", adaptor) as counted:
        millpond.Buffer(100, resource=adaptor)
        millpond.Buffer(1000, resource=pool)
    assert counted.total_bytes == 100
    assert [(each.name, each.bytes.peak) for each in adaptor.scopes()] == [("step", 100)]
    assert "step" in adaptor.report()
    assert adaptor.pop_counters() == (millpond.Counter(0, 100, 100), millpond.Counter(0, 1, 1))
    assert adaptor.get_allocations_counter().total == 1


def test_bad_arguments_are_named(pool):
    with pytest.raises(TypeError, match=r"@statistics\(\)"):
        millpond.statistics(print)
    with pytest.raises(TypeError, match="StatisticsAdaptor"):
        millpond.statistics("", pool)
    with pytest.raises(ValueError, match="'all' or 'own'"):
        millpond.statistics(threads="some")
