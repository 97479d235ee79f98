"""Corners of the frontend that verification has to follow, through the public API."""

import torch

import truefuse
from tests.aten.harness import Fn, assert_same


def assert_compiles_whole(f, *inputs):
    compiled = truefuse.compile(Fn(f), inputs=list(inputs), require_full_compilation=True)
    assert truefuse.report(compiled).verified
    assert_same(compiled(*inputs), f(*inputs))


def test_strides_that_tracing_gets_wrong_are_corrected():
    assert_compiles_whole(lambda x: torch.unique_consecutive(x, dim=1), torch.randint(0, 2, (3, 6, 2)))


def test_complex_inputs_and_results():
    def f(x, turns):
        spectrum = torch.fft.rfft(x) * turns
        return spectrum, torch.fft.irfft(spectrum)

    assert_compiles_whole(f, torch.randn(3, 8), torch.randn(5, dtype=torch.complex64))


def test_a_view_whose_start_comes_from_data():
    assert_compiles_whole(lambda x, n: (x[n.item() :], x + 1), torch.randn(5, 3), torch.tensor(2))


def test_a_search_is_verified_on_generated_boundaries_that_are_out_of_order():
    assert_compiles_whole(torch.bucketize, torch.randn(50), torch.randn(9).sort().values)
