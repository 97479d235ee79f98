"""Writes the files that show that an engine of format 1 still opens. A new format gets a folder of its own."""

from pathlib import Path

from tests.engine.models import PARAMETERS, build, collector_graph, scorer_graph

if __name__ == "__main__":
    folder = Path(__file__).parent / "format1"
    folder.mkdir(exist_ok=True)
    # SSE2 is on every x86-64 processor.
    build(scorer_graph(), parameters=PARAMETERS, arch="sse2").save(folder / "scorer.engine")
    build(collector_graph(), arch="sse2").save(folder / "collector.engine")
