import pytest
import torch
from torch import fft

from tests.aten.harness import assert_matches_eager, convert, export
from tests.ops.tables import assert_matches_at_other_sizes, draw
from truefuse.backends import backend_for
from truefuse.backends.base import Options
from truefuse.frontends.aten import import_program
from truefuse.ir import Op
from truefuse.pipeline.lower import lower


def transforms(x):
    z = torch.complex(x, x.flip(-1) / 2)
    spectra = fft.rfft(x, norm="ortho"), fft.ihfft(x, norm="ortho"), fft.fft(z, norm="ortho"), fft.fft(x, norm="ortho")
    short = fft.irfft(z[:, : x.shape[-1] // 3 + 1], x.shape[-1], norm="ortho")
    return [short, *(torch.view_as_real(y.resolve_conj()) for y in spectra), fft.irfft(z, x.shape[-1], norm="ortho")]


# One to three stages, odd and even, and lengths with a prime that is too large, alone and beside small ones.
@pytest.mark.parametrize("length", [1, 2, 3, 12, 19, 22, 23, 45, 64, 65, 242, 400, 23 * 32, 4096])
def test_every_digit_of_float64_is_kept(length):
    assert_matches_eager(transforms, [draw(2, length).double()], rtol=0, atol=1e-13)


@pytest.mark.parametrize("length", [45, 94, 400, 4096])
def test_compiled_float32_is_close_to_the_exact_result(device, length):
    x = draw(9, length)
    for got, wanted in zip(convert(transforms, [x.to(device)], device)(x.to(device)), transforms(x.double())):
        torch.testing.assert_close(got.cpu().double(), wanted, rtol=0, atol=1e-6)


def test_images(device):
    def filtered(x):
        return fft.irfft2(fft.rfft2(x) * x[..., :25], x.shape[-2:])

    assert_matches_eager(filtered, [draw(2, 3, 40, 48)], device)


@pytest.mark.parametrize(
    ("sizes", "axes", "norm"),
    [((5, 50), (1, 2), "forward"), ((53, 3), (2, 0), "backward"), ((4, 3, 49), (0, 2, 1), "ortho")],
)
def test_several_axes_cut_and_padded(sizes, axes, norm):
    def spectra(x, z):
        real = (transform(x, sizes, axes, norm) for transform in (fft.fftn, fft.ifftn, fft.rfftn))
        return [*(torch.view_as_real(y) for y in real), fft.irfftn(torch.view_as_complex(z), sizes, axes, norm)]

    assert_matches_eager(spectra, [draw(2, 6, 52).double(), draw(2, 6, 52, 2).double()], rtol=0, atol=1e-12)


def test_the_whole_spectrum_of_a_real_image(device):
    assert_matches_eager(lambda x: torch.view_as_real(fft.fft2(x, norm="ortho")), [draw(2, 6, 80)], device)


@pytest.mark.parametrize("length", [47, 48, 94])
def test_an_inverse_ignores_the_imaginary_parts_of_the_ends(length):
    z = draw(3, length // 2 + 1, 2)
    wanted = fft.irfft(torch.view_as_complex(z), length)
    z[:, [0] if length % 2 else [0, -1], 1] = torch.nan
    torch.testing.assert_close(convert(lambda z: fft.irfft(torch.view_as_complex(z), length), [z])(z), wanted)


def test_a_bounded_dynamic_length_takes_no_matrix_product(device):
    def spectra(x):
        return [torch.view_as_real(fft.rfft(x, norm="ortho")), fft.irfft(torch.complex(x, x.sin()), x.shape[1])]

    dynamic, others = ({1: torch.export.Dim.AUTO(min=4, max=41)},), [[draw(3, n)] for n in (4, 23, 40, 41)]
    compiled = assert_matches_eager(spectra, [draw(3, 30)], device, dynamic, others)
    assert all(node.op is not Op.MATMUL for node in compiled.imported.graph.nodes)


@pytest.mark.parametrize("other", [(5, 64), (5, 50)])
def test_dynamic_sizes(device, other):
    def spectra(x):
        return [torch.view_as_real(fft.rfft(x)), torch.view_as_real(fft.rfft(x.sin()[:, :40]))]

    assert_matches_at_other_sizes(spectra, [draw(3, 64)], [draw(*other)], device=device)


@pytest.mark.parametrize("length", [31, 512])
def test_a_nan_stays_in_its_row_and_the_end_bins_are_real(device, length):
    x = draw(9, length, low=0)
    x[4, 27] = torch.nan
    spectrum = assert_matches_eager(lambda x: fft.rfft(x).abs(), [x], device)(x.to(device))
    assert spectrum.isnan().any(1).tolist() == [row == 4 for row in range(9)]
    parts = convert(lambda x: torch.view_as_real(fft.rfft(x)), [x[:4].to(device)], device)(x[:4].to(device))
    assert not parts[:, [0] if length % 2 else [0, -1], 1].any()


@pytest.mark.parametrize(("target", "arch"), [("cpu", None), ("cuda", "sm_90")])
def test_a_stage_is_one_kernel(target, arch):
    if target == "cuda":
        pytest.importorskip("triton")
    graph = import_program(export(lambda x: torch.view_as_real(fft.rfft(x)), [draw(64, 480)])).graph
    assert len(lower(graph, backend_for(target, arch=arch), Options(effort=0)).plan.kernels) == 3
