"""The samplers by themselves, on logits that no model gives."""

import numpy as np
import pytest

from tests.support.engines import build
from truefuse.generation.sampling import sampler_graph
from truefuse.generation.state import FREE, Count, Extents, Rate


@pytest.mark.parametrize("vocabulary", [7, 50_001])
def test_greedy_search_is_argmax_with_ties_signed_zeros_infinities_and_nans(vocabulary, device):
    random, tiny = np.random.default_rng(0), np.finfo(np.float32).smallest_normal
    ends = [0.0, -0.0], [-0.0, 0.0], [-tiny, tiny], [np.inf, np.inf], [np.inf, np.nan], [-np.nan, np.nan], [3, 3]
    logits = -np.abs(random.standard_normal((len(ends) + 3, vocabulary), np.float32)) - 1
    logits[: len(ends), [2, -1]] = ends
    logits[-2], logits[-1] = -np.inf, random.standard_normal(vocabulary)
    rows = len(logits)
    given = {
        "logits": logits,
        "tokens": np.full((rows, 4), FREE),
        "column": np.array([1]),
        "finished": np.zeros(rows, bool),
        "roles": np.zeros(vocabulary, np.uint8),
        "counts": np.zeros(len(Count), np.int64),
        "rates": np.ones(len(Rate), np.float32),
    }
    results = build(sampler_graph(Extents(4, rows, 4), vocabulary, True, 1), device).run(given)
    np.testing.assert_array_equal(results["tokens.next"][:, 2], logits.argmax(1))
