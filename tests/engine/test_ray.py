"""A real Ray on this machine, on loopback only and with usage reporting off."""

import importlib.util

import pytest

from tests.engine.models import run_python


@pytest.mark.skipif(importlib.util.find_spec("ray") is None, reason="needs the ray extra")
def test_tasks_data_and_serve():
    # Ray reads its settings when it is imported and leaves threads behind, so it gets a process of its own.
    output = run_python("from tests.engine import on_ray; on_ray.main()")
    assert [line for line in output.splitlines() if line.startswith("passed")] == [
        "passed: tasks",
        "passed: batch_job",
        "passed: service",
    ]
