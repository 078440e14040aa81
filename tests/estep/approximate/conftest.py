import pytest

from pymc_em.estep.dirichlet import DirichletMarginal


@pytest.fixture(autouse=True)
def no_exact_shares(monkeypatch):
    """The Dirichlet-multinomial serves these tests as a closed form for the approximations."""
    monkeypatch.setattr(DirichletMarginal, "of", lambda problem: None)
