"""Draw docs/images/speed.png from the table of `speed.py` that docs/performance.md holds."""

from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"


def read_table() -> list[tuple[str, float, float | None]]:
    """The name, ratio and target of each row that has a peer."""
    page = (DOCS / "performance.md").read_text()
    lines = page[page.index("| Work | Peer |") :].split("\n\n")[0].splitlines()[2:]
    rows = [[cell.strip() for cell in line.split("|")[1:]] for line in lines]
    return [
        (f"{work}, {peer}", float(ratio), float(target.split(",")[0]) if target else None)
        for work, peer, _, _, ratio, target, *_ in rows
        if peer != "one thread"
    ]


def main() -> None:
    names, ratios, targets = zip(*read_table())
    figure, axes = plt.subplots(figsize=(8, 0.32 * len(names) + 1), layout="constrained")
    colours = ["C0" if ratio >= 1 else "C1" for ratio in ratios]
    axes.barh(names, [ratio - 1 for ratio in ratios], left=1, color=colours)
    for place, (ratio, target) in enumerate(zip(ratios, targets)):
        axes.text(1.15 * max(ratio, target or 1), place, f"{ratio:g}", va="center")
    axes.plot([target or float("nan") for target in targets], names, "k|", ms=14, label="target")
    axes.axvline(1, color="k", linewidth=0.8)
    axes.set(xscale="log", xlim=(min(*ratios, 1) / 2, max(ratios) * 3))
    axes.set_xlabel("Times as fast as the peer")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside upper right")
    figure.savefig(DOCS / "images/speed.png", dpi=100)


if __name__ == "__main__":
    main()
