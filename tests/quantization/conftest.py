import pytest

from truefuse.quantization import timing


@pytest.fixture(autouse=True)
def equal_times(monkeypatch):
    """The engines are profiled, but no layer counts as slower, so that no test depends on a timing."""
    monkeypatch.setattr(timing, "is_slower", lambda *_: False)
