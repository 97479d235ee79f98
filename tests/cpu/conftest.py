import pytest

from truefuse.backends.cpu import backend


@pytest.fixture
def fast_paths(monkeypatch):
    """Gives small problems the code that large ones get."""
    monkeypatch.setattr(backend, "SMALL_WORK", 0)
