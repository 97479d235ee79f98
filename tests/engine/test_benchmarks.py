"""The benchmark harness, and what it reports."""

import json
from xml.etree import ElementTree

import pytest
import torch

from benchmarks import harness, names, peers, render, workloads


def test_a_failure_does_not_lose_the_other_results(tmp_path):
    path = tmp_path / "results.json"
    options = harness.parser("").parse_args(
        f"--device cpu --threads 1 --rounds 2 --seconds 0.01 --profile -o {path}".split()
    )
    harness.Session(options, tmp_path, reuse=True).run(["grid_8_to_4_border_smooth", "tiny", "absent"], ["truefuse"])
    results = json.loads(path.read_text())
    grid, tiny, absent = results["rows"]
    assert "absent" in absent["failure"] and harness.exit_status(results) == 1
    for row in (grid, tiny):
        assert harness.is_valid(row) and row["verified"] and row["calls"] >= 4 and len(row["profile"]) == row["kernels"]
    assert tiny["flops"] == 2 * 2 * 16 * 14 * 14 * (27 + 10) and results["machine"]["flops"]["float32"] > 0


def test_quantize_applies_to_truefuse_and_not_to_its_float_baseline(tmp_path):
    options = harness.parser("").parse_args(["--device", "cpu", "--quantize", "int8"])
    tasks = [harness.Task.of("tiny", peer, options, 1, tmp_path) for peer in ("truefuse", "truefuse-float")]
    # A convolution this wide needs a calibrated scale, and a linear layer does not.
    model = torch.nn.Sequential(torch.nn.Conv2d(32, 32, 3), torch.nn.Flatten(), torch.nn.Linear(32 * 36, 64)).eval()
    workload = workloads.Workload(model, (torch.randn(2, 32, 8, 8),), torch.float32)
    narrow, plain = (peers.PEERS[task.peer](workload, task).facts for task in tasks)
    assert narrow["quantized_layers"] > 0 == plain["quantized_layers"]
    assert [task.quantized_error for task in tasks] == [0.5, 0]


@pytest.mark.parametrize("name", [*names.PRODUCTION, "llama8b_linears"])
def test_a_production_workload_takes_its_inputs(name):
    pytest.importorskip("diffusers"), pytest.importorskip("timm")
    from benchmarks import production

    model, inputs = production.load(name, "meta")
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):
        assert all(x.is_floating_point() for x in torch.utils._pytree.tree_leaves(model(*inputs)))


def test_speed_up_is_over_the_fastest_peer_that_is_right():
    def row(workload, peer, seconds, matches=True):
        return {"workload": workload, "peer": peer, "seconds": seconds, "matches": matches, "build_seconds": 1}

    rows = [row("a", "truefuse", 0.001), row("a", "eager", 0.008), row("a", "inductor", 0.002, matches=False)]
    rows += [row("b", "truefuse", 0.004), row("b", "eager", 0.003), row("b", "inductor", 0.002)]
    rows += [row("c", "truefuse", 0.001, matches=False), row("c", "eager", 0.003)]
    results = {"device": "cpu", "rows": rows}
    text = render.markdown(results)
    assert "| `a` | 1.00 | 8.00 | 2.00 (wrong) |  | 8.00× |" in text
    assert "on 2 of 3 workloads: geometric mean 2.00×, lowest 0.50×" in text
    labels = [element.text for element in ElementTree.fromstring(render.svg(results))]
    assert "8.00× eager" in labels and "0.50× inductor" in labels
