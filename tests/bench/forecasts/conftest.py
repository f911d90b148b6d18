import pytest


@pytest.fixture
def without_ladder(monkeypatch):
    """The advice below the table takes many more searches than the table itself. tests/planning checks it."""
    monkeypatch.setattr("megatrain.bench.forecasts.table._ladder", lambda *_: "")
