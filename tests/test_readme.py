import re
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]


def test_the_example_runs():
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    exec(example, names := {})
    torch.testing.assert_close(names["y"], names["model"](names["x"]), rtol=1e-2, atol=1e-2)


def test_links_between_pages_lead_somewhere():
    pages = [ROOT / "README.md", ROOT / "benchmarks" / "README.md", *(ROOT / "docs").glob("*.md")]
    links = [(page, link) for page in pages for link in re.findall(r"\]\((?!http)([\w./-]+)", page.read_text())]
    assert links and not [(page.name, link) for page, link in links if not (page.parent / link).exists()]
