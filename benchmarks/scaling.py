"""Time and memory of a step at ten times the rows, and at ten times the components.

In full it takes a few minutes, and several GB for the largest data.

A step is one E-step and one M-step. Its memory is what it takes beyond the model and its analysis.
`chains.py` shows the same for the steps of a chain.
"""

import workloads
from measuring import duration, options, peak_megabytes, print_setting, table, timed
from workloads import Workload

import pymc_em

SIZES = {
    "w1": (1_000_000, 5),
    "w2": (200_000, 8),
    "w3": (200_000, 5),
    "w5": (200_000, 3),
    "gamma_regressions": (200_000, 3),
    "regressions": (1_000_000, 3),
}


def measure(work: Workload) -> tuple[float, float, float, float]:
    """The seconds of an E-step and of an M-step, and the megabytes of the set-up and of a step."""
    made = []

    def set_up() -> None:
        made.append(em := pymc_em.EM(work.model, objective="mle", executor=1))
        em.log_likelihood(work.start)

    set_up_memory, (em,) = peak_megabytes(set_up), made
    e_seconds, e = timed(lambda: em.e_step(work.start))
    m_seconds = timed(lambda: em.m_step(e), 2)[0]
    return (
        e_seconds,
        m_seconds,
        set_up_memory,
        peak_megabytes(lambda: em.m_step(em.e_step(work.start))),
    )


def main() -> None:
    chosen = options(__doc__, SIZES)
    print_setting("llvmlite")
    headings = "Work", "Rows", "Components", "E-step", "M-step", "Time", "Set-up peak", "Step peak"
    row = table(*headings)
    for name in chosen.rows:
        n_rows, k = SIZES[name]
        n_rows //= 50 if chosen.quick else 1
        base = 0.0
        for rows, components in ((n_rows, k), (10 * n_rows, k), (n_rows, 10 * k)):
            e_step, m_step, *memory = measure(getattr(workloads, name)(rows, components))
            base = base or e_step + m_step
            times = duration(e_step), duration(m_step), f"x {(e_step + m_step) / base:.1f}"
            row(name, f"{rows:,}", components, *times, *(f"{size:.1f} MB" for size in memory))


if __name__ == "__main__":
    main()
