"""A number that says so when it is a Monte Carlo estimate."""

from typing import Self


class Estimated(float):
    """A float with its Monte Carlo standard error, `mcse`."""

    mcse: float

    def __new__(cls, value: float, mcse: float = 0.0) -> Self:
        number = super().__new__(cls, value)
        number.mcse = float(mcse)
        return number

    def __repr__(self) -> str:
        return f"{float(self):.3f} (Monte Carlo error {self.mcse:.2g})"


def with_error(value: float, mcse: float) -> float:
    """`value` as a plain float, unless it has a Monte Carlo error."""
    return Estimated(value, mcse) if mcse else float(value)
