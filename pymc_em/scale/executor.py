"""Where work runs: this machine's threads, or the workers of a Dask client."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import cloudpickle
import numpy as np

from pymc_em.threads import using_threads


@dataclass(frozen=True)
class Executor:
    """The `executor` argument, checked."""

    threads: int | None = None
    client: Any = None

    @classmethod
    def of(cls, executor: Any) -> "Executor":
        if executor is None:
            return cls()
        if isinstance(executor, Integral) and not isinstance(executor, bool) and int(executor) > 0:
            return cls(int(executor))
        if hasattr(executor, "scheduler_info"):
            return cls(client=executor)
        raise ValueError(
            "executor must be None, a positive number of threads or a distributed.Client, not "
            f"{executor!r}."
        )

    def map[T, R](self, function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """`function` of each item, in order: on the workers if there are any, or else here.

        Each worker receives `function` once, so what it holds is compiled once.
        """
        if self.client is None:
            yield from map(function, items)
            return
        shared = self.place(cloudpickle.loads, cloudpickle.dumps(function))
        futures = [self.place(on_worker, shared, item) for item in items]
        try:
            for future in futures:
                yield future.result()
        finally:
            self.client.cancel(futures)

    def place(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """A future that the scheduler can compute again if its worker is lost, unlike a scatter."""
        import dask

        with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1EB"}):
            return self.client.submit(function, *arguments, pure=False, **options)


def on_worker[R](function: Callable[..., R], *arguments: Any) -> R:
    """Call `function` as a task: in one thread, because Dask runs a task for each."""
    with np.errstate(all="ignore"), using_threads(1):
        return function(*arguments)
