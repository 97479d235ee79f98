import pytest
import torch
import torch.nn.functional as F

from tests.aten.harness import assert_matches_eager
from tests.ops.tables import assert_matches_at_other_sizes, draw
from truefuse import ops
from truefuse.errors import GraphError
from truefuse.ir import DType, Op, Tracer, sym

TARGETS = [
    {"size": (4, 5)},
    {"size": (1, 17)},  # not (17, 1): at a width of 1, antialiasing in eager PyTorch repeats the first row
    {"size": (11, 26)},
    {"scale_factor": 2},
    {"scale_factor": (1.45, 0.6)},
    {"scale_factor": (1.05, 2.05)},
]
SETTINGS = [
    {"mode": "nearest"},
    {"mode": "nearest-exact"},
    {"mode": "area"},
    *(
        {"mode": mode, "align_corners": corners, "antialias": antialias}
        for mode in ("bilinear", "bicubic")
        for corners in (False, True)
        for antialias in (False, True)
    ),
]


def resized(setting, targets):
    return lambda x: [F.interpolate(x, **setting, **target) for target in targets]


@pytest.mark.parametrize("setting", SETTINGS, ids=lambda setting: "-".join(map(str, setting.values())))
def test_images(setting):
    assert_matches_eager(resized(setting, TARGETS), (draw(2, 2, 11, 13),))


def test_symbolic_sizes():
    def program(x):
        fixed = [F.interpolate(x, (4, 5), **setting) for setting in SETTINGS]
        return fixed, [resized(SETTINGS[i], TARGETS[3:5])(x) for i in (0, 3, -1)]

    assert_matches_at_other_sizes(program, (draw(2, 2, 12, 14),), (draw(3, 2, 23, 7),))


@pytest.mark.skipif(not hasattr(torch.ops.aten, "_upsample_lanczos2d_aa"), reason="this PyTorch has no Lanczos mode")
def test_lanczos():
    assert_matches_eager(resized({"mode": "lanczos", "antialias": True}, TARGETS), (draw(2, 2, 11, 13),))


def test_other_ranks():
    def program(x):
        lines = [F.interpolate(x[0, 0], scale_factor=1.7, mode=mode) for mode in ("nearest", "nearest-exact", "linear")]
        return lines, [F.interpolate(x, (5, 2, 9), mode=mode) for mode in ("nearest", "nearest-exact", "trilinear")]

    assert_matches_eager(program, (draw(1, 2, 3, 4, 5),))


def test_nearest_rounds_as_float32_does():
    # 41 * float32(1 / 41) is below 1, so PyTorch does not simply repeat each element 41 times.
    def program(x):
        return [F.interpolate(x, size) for size in (*range(1, 40), 14 * 41)]

    assert_matches_eager(program, (torch.arange(14.0).reshape(1, 1, 14),))


def test_growing_by_a_whole_factor_is_only_a_view():
    side = sym.symbol("side", 1)
    with Tracer() as tracer:
        x = tracer.input("x", DType.F32, (1, 3, side, 5))
        graph = tracer.finish([ops.resize(x, (2 * side, 15), "nearest", "asymmetric", rounding="floor")])
    assert {node.op for node in graph.nodes} == {Op.VIEW}


def test_an_unknown_mode_is_an_error():
    with pytest.raises(GraphError, match="unknown resize mode 'bilinear'"):
        ops.resize(ops.zeros((2, 2), DType.F32), (4, 4), "bilinear")


def test_compiled(device):
    def program(x):
        return (
            F.interpolate(x, scale_factor=2),
            F.interpolate(x, (7, 20), mode="nearest-exact"),
            F.interpolate(x, (20, 7), mode="bilinear", align_corners=True),
            F.interpolate(x, scale_factor=1.45, mode="bicubic"),
            F.interpolate(x, (4, 5), mode="bicubic", antialias=True),
        )

    assert_matches_eager(program, (draw(2, 2, 11, 13),), device)
