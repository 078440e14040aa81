"""What the benchmarks share: options, clocks, memory, a Markdown table, and calls to R."""

import argparse
import os
import platform
import shutil
import subprocess
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np


def options(description: str | None, rows: Iterable[str] = ()) -> argparse.Namespace:
    """The command line: `quick`, and the chosen `rows`, which are by default all of them."""
    rows, parser = list(rows), argparse.ArgumentParser(description=description)
    parser.add_argument("--quick", action="store_true", help="small inputs, to see that it runs")
    if rows:
        parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(rows)}")
    chosen = parser.parse_args()
    chosen.rows = getattr(chosen, "rows", None) or rows
    if unknown := set(chosen.rows) - set(rows):
        parser.error(f"there is no row named {', '.join(sorted(unknown))}")
    return chosen


def timed[R](
    call: Callable[[], R], repeats: int = 3, clock: Callable[[], float] = time.process_time
) -> tuple[float, R]:
    """The least time that `call` took, in seconds of CPU by default, and its result."""
    times = []
    for _ in range(repeats):
        began = clock()
        result = call()
        times.append(clock() - began)
    return min(times), result


def in_turns[R](
    calls: Sequence[Callable[[], R]],
    rounds: int,
    repeats: int = 1,
    clock: Callable[[], float] = time.process_time,
) -> list[tuple[float, R]]:
    """`timed` for several calls that take turns, so that a slow spell falls on all of them."""
    found = [[timed(call, repeats, clock) for call in calls] for _ in range(rounds)]
    return [min(own, key=lambda pair: pair[0]) for own in zip(*found)]


def per_iteration[R](
    fit: Callable[[int], R],
    n: int,
    repeats: int = 2,
    clock: Callable[[], float] = time.process_time,
) -> tuple[float, R]:
    """Seconds for each iteration without the set-up, from `fit(n)` less `fit(1)`, and `fit(n)`."""
    short = timed(lambda: fit(1), repeats + 1, clock)[0]
    long, result = timed(lambda: fit(n), repeats, clock)
    return (long - short) / (n - 1), result


def peak_megabytes(call: Callable[[], Any]) -> float:
    """The most memory that `call` held at once in Python objects and NumPy arrays."""
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


def duration(seconds: float) -> str:
    """A time to three figures, with its unit."""
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"


def table(*headings: str) -> Callable[..., None]:
    """Print the head of a Markdown table, and return the function that prints a row of it."""

    def row(*cells: Any) -> None:
        print(f"| {' | '.join(map(str, cells))} |", flush=True)

    row(*headings)
    print("|---" * len(headings) + "|")
    return row


def print_setting(*packages: str, r_packages: Sequence[str] = ()) -> None:
    """Print the processor, and the versions of ours and of these packages."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    found = [f"{name} {version(name)}" for name in ("pymc-em", "pymc", "numpy", *packages)]
    for name in r_packages if has_r() else ():
        found.append(f"{name} {_rscript(f'cat(format(packageVersion("{name}")))')} (R)")
    print(f"{next(names, platform.machine())}, {os.cpu_count()} cores; {', '.join(found)}\n")


def has_r() -> bool:
    """Whether `Rscript` is on the PATH."""
    return shutil.which("Rscript") is not None


def run_r(code: str, **arrays: Any) -> np.ndarray:
    """The numbers that R `code` leaves in `result`. It sees each array by its keyword."""
    with tempfile.TemporaryDirectory() as folder:
        lines = []
        for name, array in arrays.items():
            array = np.asarray(array, float)
            array.T.tofile(Path(folder, name))
            read = f'readBin("{name}", "double", {array.size})'
            shaped = f"array({read}, c{array.shape})" if array.ndim > 1 else read
            lines.append(f"{name} <- {shaped}")
        lines += [code, 'writeBin(as.double(result), "result")']
        _rscript("\n".join(lines), folder)
        return np.fromfile(Path(folder, "result"))


def _rscript(code: str, folder: str | None = None) -> str:
    one_thread = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    return subprocess.check_output(
        ["Rscript", "-"], input=code, text=True, cwd=folder, env=one_thread
    )
