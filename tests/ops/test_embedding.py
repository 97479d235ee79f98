import pytest
import torch
import torch.nn.functional as F

from tests.aten.harness import assert_matches_eager, convert
from tests.ops.tables import draw
from truefuse.errors import InputError

# The second bag is empty, and the last holds only the padding index.
INPUTS = draw(6, 3), torch.tensor([4, 0, 2, 2, 5, 1, 2]), torch.tensor([0, 3, 3, 6])


def bags(mode):
    return lambda table, ids, offsets: (
        F.embedding_bag(ids, table, offsets, mode=mode),
        F.embedding_bag(ids, table, offsets, mode=mode, padding_idx=2),
        F.embedding_bag(ids, table, offsets, mode=mode, padding_idx=-1),
        F.embedding_bag(ids[:6], table, offsets, mode=mode, include_last_offset=True),
        F.embedding_bag(ids[:6].reshape(2, 3), table, mode=mode),
        F.embedding_bag(ids[:6].reshape(2, 3), table, mode=mode, padding_idx=2),
        # Evenly spaced offsets, with a last bag that is longer than the others.
        F.embedding_bag(ids, table, torch.arange(0, 6, 2, device=ids.device), mode=mode),
    )


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags(mode):
    assert_matches_eager(bags(mode), INPUTS)


def test_max_norm_rescales_the_rows_that_are_used():
    assert_matches_eager(lambda table, ids: F.embedding(ids, table, max_norm=0.9), INPUTS[:2])


@pytest.mark.parametrize("index", [-1, 6])
def test_an_index_out_of_range_is_an_error(index):
    table, ids, _ = INPUTS
    lookup = convert(lambda table, ids: F.embedding(ids, table), (table, ids))
    with pytest.raises(InputError, match="out of range"):
        lookup(table, torch.full_like(ids, index))


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_many_bags_from_a_large_table(device, mode):
    ids = draw(700, low=0, high=9000).long()
    offsets = torch.cat([torch.tensor([0, 0]), draw(60, low=0, high=700).long().sort()[0], torch.tensor([700, 700])])
    assert_matches_eager(lambda *x: F.embedding_bag(*x, mode=mode), (ids, draw(9000, 45), offsets), device)


def test_a_gather_checks_its_indices_as_it_reads_them(device):
    x, ids = draw(40, 50).to(device), draw(40, 70, low=0, high=50).long().to(device)
    gather = assert_matches_eager(lambda x, ids: x.gather(1, ids), (x, ids), device)
    for wrong in (-1, 50):
        ids[39, 69] = wrong
        with pytest.raises(InputError, match="out of range"):
            gather(x, ids).cpu()


def test_compiled(device):
    def program(table, ids, offsets):
        weighted = F.embedding_bag(ids, table, offsets, mode="sum", per_sample_weights=ids * 0.5)
        return F.embedding(ids.int()[None], table), weighted, bags("max")(table, ids, offsets)[1]

    assert_matches_eager(program, INPUTS, device)
