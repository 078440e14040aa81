"""Data flows one way, in the order of the contributor's map."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_each_part_imports_only_from_those_above_it():
    table = (ROOT / "docs" / "contributing.md").read_text().split("## One fit")[0]
    cells = re.findall(r"^\| (`.*?) \|", table, re.MULTILINE)
    order = [name for cell in cells for name in re.findall(r"`(\w+)", cell)]
    upward = []
    for path in (ROOT / "pymc_em").rglob("*.py"):
        part = path.relative_to(ROOT / "pymc_em").parts[0].removesuffix(".py")
        if part != "__init__":
            imported = re.findall(r"^\s*from pymc_em\.(\w+)", path.read_text(), re.MULTILINE)
            upward += [
                (path.name, name) for name in imported if order.index(name) > order.index(part)
            ]
    assert upward == []
