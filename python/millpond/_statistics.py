"""Counts allocations for the length of a `with` block or a call."""

import functools
import inspect
import threading
from collections.abc import Callable, Generator
from contextlib import contextmanager
from typing import Any, Literal, Self, TypeVar, cast

from millpond import _core
from millpond._records import Counter

_Function = TypeVar("_Function", bound=Callable[..., Any])
_NOTHING = Counter(0, 0, 0)


class statistics:  # noqa: N801 - it is used as a function is, like contextlib.suppress.
    """Counts requested bytes and allocations from zero, as a context manager or a decorator.

    It counts the blocks of every device pool and plain device resource in the process, or with
    `adaptor` those that pass through that. With `threads="own"` it counts the entering thread only.

    One object may be entered again, and on several threads at once; each run counts by itself. The
    figures are those of the innermost run that this thread has open, or else of the latest run.
    Runs with a name are added up in `process_scopes()`, or in the adaptor's `scopes()`. A decorator
    with no name takes that of its function.
    """

    __module__ = "millpond"

    def __init__(
        self,
        name: str = "",
        adaptor: _core.StatisticsAdaptor | None = None,
        *,
        threads: Literal["all", "own"] = "all",
    ) -> None:
        if not isinstance(name, str):
            hint = "; as a decorator, write @statistics()" if callable(name) else ""
            raise TypeError(f"the name must be a str, not {type(name).__name__}{hint}")
        if not isinstance(adaptor, _core.StatisticsAdaptor | None):
            raise TypeError(f"a StatisticsAdaptor is needed, not {type(adaptor).__name__}")
        if threads not in ("all", "own"):
            raise ValueError(f"threads must be 'all' or 'own', not {threads!r}")
        self.name = name
        self._adaptor = adaptor
        self._own_thread = threads == "own"
        self._open: list[tuple[int, _core._Tally]] = []
        self._latest: _core._Tally | None = None

    def __enter__(self) -> Self:
        self._begin(self.name)
        return self

    def __exit__(self, *error: object) -> None:
        # A generator may be resumed on another thread than the one that entered.
        self._end(self._innermost() or self._open[-1])

    def __call__(self, function: _Function) -> _Function:
        """Counts each call; for a generator or coroutine function, from first step to last."""
        name = self.name or getattr(function, "__qualname__", type(function).__qualname__)

        def call(*args: object, **kwargs: object) -> object:
            with self._run(name):
                return function(*args, **kwargs)

        def generate(*args: object, **kwargs: object) -> Generator[object, object, object]:
            with self._run(name):
                return (yield from function(*args, **kwargs))

        async def wait(*args: object, **kwargs: object) -> object:
            with self._run(name):
                return await function(*args, **kwargs)

        if inspect.isasyncgenfunction(function):
            raise TypeError("in an asynchronous generator, use statistics() in a with statement")
        wrapper: Callable[..., object] = call
        if inspect.isgeneratorfunction(function):
            wrapper = generate
        elif inspect.iscoroutinefunction(function):
            wrapper = wait
        return cast(_Function, functools.wraps(function)(wrapper))

    @property
    def current_bytes(self) -> int:
        """Allocated less freed. Frees of older blocks can make it negative."""
        return self._read()[0].value

    @property
    def peak_bytes(self) -> int:
        """The highest that `current_bytes` has been."""
        return self._read()[0].peak

    @property
    def total_bytes(self) -> int:
        """All that was allocated."""
        return self._read()[0].total

    @property
    def current_allocations(self) -> int:
        return self._read()[1].value

    @property
    def peak_allocations(self) -> int:
        return self._read()[1].peak

    @property
    def total_allocations(self) -> int:
        return self._read()[1].total

    def __repr__(self) -> str:
        size, count = self._read()
        return (
            f"<millpond.statistics {self.name!r}: peak {_core.format_size(size.peak)}, "
            f"total {_core.format_size(size.total)} in {count.total} allocations>"
        )

    # There is no lock, since a finaliser or a signal handler may enter in the middle of any of
    # these. Each change to the list is one atomic call.

    def _begin(self, name: str) -> tuple[int, _core._Tally]:
        run = (threading.get_ident(), _core._Tally(name, self._adaptor, self._own_thread))
        self._open.append(run)
        self._latest = run[1]
        return run

    def _end(self, run: tuple[int, _core._Tally]) -> None:
        run[1].end()
        self._open.remove(run)
        self._latest = run[1]

    @contextmanager
    def _run(self, name: str) -> Generator[None, None, None]:
        run = self._begin(name)
        try:
            yield
        finally:
            self._end(run)

    def _innermost(self) -> tuple[int, _core._Tally] | None:
        thread = threading.get_ident()
        return next((run for run in self._open[::-1] if run[0] == thread), None)

    def _read(self) -> tuple[Counter, Counter]:
        run = self._innermost()
        tally = run[1] if run else self._latest
        return tally.read() if tally else (_NOTHING, _NOTHING)
