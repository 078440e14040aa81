"""Run many jobs as coroutines, and answer what they ask for in batches.

A job is plain code, so a search in a batch is the very search of a single fit. Greenlets hold the
jobs' stacks: one runs at a time, in a fixed order.
"""

from collections import deque
from collections.abc import Callable, Sequence
from contextvars import copy_context
from typing import Any

from greenlet import getcurrent, greenlet

PENDING: Any = object()
"""The answer to a request that needs another turn."""

type Service = Callable[[list[int], list[Any]], Sequence[Any]]
"""From the numbers of some jobs and their requests, to the answers."""


class Lockstep:
    """One run of `count` jobs."""

    def __init__(self, count: int):
        self._ready: deque[tuple[int, Any]] = deque((number, number) for number in range(count))
        """The jobs that can go on, each with its answer, or at first with its number."""
        self._waiting: dict[Service, dict[int, Any]] = {}

    def ask(self, number: int, service: Service, request: Any) -> Any:
        """For job `number`: wait until the request has been served, along with others."""
        self._waiting.setdefault(service, {})[number] = request
        return self._runner.switch()

    def run[R](self, job: Callable[[int], R]) -> list[R]:
        """`job` of each number."""
        self._runner, results = getcurrent(), list[Any](self._ready)
        jobs = [greenlet(job) for _ in results]
        for own in jobs:
            own.gr_context = copy_context()
        try:
            while self._ready or any(self._waiting.values()):
                if self._ready:
                    number, answer = self._ready.popleft()
                    results[number] = jobs[number].switch(answer)
                else:
                    self._serve()
        finally:
            for own in filter(None, jobs):  # They wait still if another failed, or after Ctrl-C.
                own.throw()
        return results

    def _serve(self) -> None:
        """The longest queue first, so that every batch is as large as it can be."""
        service = max(self._waiting, key=lambda own: len(self._waiting[own]))
        queue = self._waiting[service]
        numbers = list(queue)
        for number, answer in zip(numbers, service(numbers, list(queue.values()))):
            if answer is not PENDING:
                self._ready.append((number, answer))
                del queue[number]
