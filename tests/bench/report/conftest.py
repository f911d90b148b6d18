import pytest

from megatrain.bench.report import plots


@pytest.fixture
def drawing():
    """A test that asks for this has its plots drawn, which takes most of a report's time."""


@pytest.fixture(autouse=True)
def _skip_drawing(request, monkeypatch):
    if "drawing" not in request.fixturenames:
        monkeypatch.setattr(plots, "drawn", lambda figure: None)


@pytest.fixture
def figures(monkeypatch):
    """Those that would have been drawn."""
    found = []
    monkeypatch.setattr(plots, "drawn", found.append)
    return found
