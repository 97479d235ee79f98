"""Fixtures for every test."""

import functools
import shutil
import sys

import hypothesis
import pytest

# Every run tries the same examples, and a busy machine fails none. `--hypothesis-profile long` tries many new ones.
hypothesis.settings.register_profile(
    "quick", derandomize=True, database=None, deadline=None, suppress_health_check=[hypothesis.HealthCheck.too_slow]
)
hypothesis.settings.register_profile(
    "long", hypothesis.settings.get_profile("quick"), derandomize=False, max_examples=5000
)
hypothesis.settings.load_profile("quick")


@functools.cache
def has_gpu():
    if shutil.which("nvidia-smi") is None:
        return False
    import torch

    return torch.cuda.is_available()


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs an NVIDIA GPU")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def seeded():
    """A test draws the same numbers whichever ran before it."""
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRUEFUSE_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "cache"))
        yield
