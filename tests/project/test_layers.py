"""Data flows one way, in the order of the contributor's map."""

import ast
import re
import subprocess
import sys
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import pymc as pm
import pytest

import pymc_em

ROOT = Path(__file__).parents[2]
TREES = {
    path.relative_to(ROOT / "pymc_em").with_suffix("").parts: ast.parse(path.read_text())
    for path in (ROOT / "pymc_em").rglob("*.py")
    if path.name != "__init__.py"
}


def imports():
    """Every (importer, imported) pair of modules, wherever in a file the import stands."""
    for module, tree in TREES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom):
                assert not node.level, module
                names = [f"{node.module}.{alias.name}" for alias in node.names]
            else:
                names = [a.name for a in node.names] if isinstance(node, ast.Import) else []
            for package, *parts in (name.split(".") for name in names):
                if package == "pymc_em" and parts:
                    yield module, tuple(parts) if tuple(parts) in TREES else tuple(parts[:-1])


def test_no_modules_or_packages_import_each_other():
    needs = defaultdict(set)
    for importer, imported in imports():
        depth = next(i for i, (a, b) in enumerate(zip(importer, imported), 1) if a != b)
        needs[importer[:depth]].add(imported[:depth])
    assert len(list(TopologicalSorter(needs).static_order())) > 100


def test_each_part_imports_only_from_those_above_it():
    table = (ROOT / "docs" / "contributing.md").read_text().split("## One fit")[0]
    cells = re.findall(r"^\| (`.*?) \|", table, re.MULTILINE)
    order = [name for cell in cells for name in re.findall(r"`(\w+)", cell)]
    assert [(a, b) for a, b in imports() if order.index(b[0]) > order.index(a[0])] == []


def test_the_optimiser_knows_only_the_contract_of_the_e_step():
    above = [(a, b) for a, b in imports() if a[0] in ("mstep", "optimize") and b[0] == "estep"]
    assert {b[1] for _, b in above} <= {"contract", "fixed_labels"}


def test_nothing_inspects_an_e_step():
    calls = [
        ast.unparse(node)
        for tree in TREES.values()
        for node in ast.walk(tree)
        if isinstance(node, ast.Call)
        and ast.unparse(node.func) in ("getattr", "hasattr", "isinstance", "vars")
    ]
    assert [call for call in calls if re.search(r"[mM]arginal\b|e_step\b|\.inner\b", call)] == []


@pytest.mark.slow
def test_a_plain_fit_loads_no_backend():
    script = """
import sys, pymc as pm, pymc_em
with pm.Model():
    pm.Normal("y", pm.Flat("mu"), observed=[1.0, 2.0])
    pymc_em.fit(progressbar=False)
print([name for name in sys.modules if name.startswith("pymc_em.backends")])
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=ROOT)
    assert run.stdout.strip() == "[]", run.stderr


def test_em_has_only_its_documented_members():
    with pm.Model():
        pm.Normal("y", pm.Flat("mu"), observed=[1.0, 2.0])
        public = {name for name in object.__dir__(pymc_em.EM()) if not name.startswith("_")}
    assert public == {"Q", "e_step", "fit", "log_likelihood", "lower_bound", "m_step", "model"}
