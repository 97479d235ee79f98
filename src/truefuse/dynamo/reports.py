"""Finds the report of whatever stands for a compiled PyTorch model."""

from __future__ import annotations

from typing import Any

from truefuse.build.report import Report
from truefuse.dynamo.backend import reports_of


def report_of(compiled: Any) -> Report:
    if (reports := reports_of(compiled)) is not None:
        return Report.merge(reports) if reports else Report(partitioning="nothing is compiled until the first call")
    raise TypeError(f"truefuse did not compile this {type(compiled).__name__}, so it has no report")
