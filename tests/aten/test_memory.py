"""Views, in-place writes, and the aliasing and strides of results."""

import pytest
import torch

from tests.aten.harness import assert_matches_eager, assert_same, convert, export
from truefuse.errors import InputError, UnsupportedError
from truefuse.frontends.aten import import_program
from truefuse.ir import Op

VIEWS = {
    "slice": lambda x: x[1:3],
    "steps": lambda x: x[::2, 1::2, 2:],
    "select": lambda x: x[-1, :, 2],
    "element": lambda x: x[1, 2, 3],
    "permute": lambda x: x.permute(2, 0, 1)[1:, 0],
    "reshape": lambda x: x.reshape(10, 12)[3:, ::5],
    "flatten": lambda x: x.flatten(1)[:, 7:19].unflatten(1, (3, 4)),
    "diagonal": lambda x: x.diagonal(1, 2, 0),
    "unfold": lambda x: x.unfold(2, 2, 3),
    "chunk": lambda x: x.chunk(2, 1)[1],
    "unbind": lambda x: x.unbind(2)[4].t(),
    "as_strided": lambda x: x[1:].as_strided((3, 4), (2, 17)),
    "decomposed": lambda x: x.tensor_split([1, 4], 2)[1],
    "same": lambda x: torch.nn.functional.dropout(x.contiguous().float(), training=False),
}


def sample():
    return torch.randn(4, 5, 6)


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_writes_and_views_see_each_other(view):
    def f(x):
        y = x + 1
        part, earlier = view(y), y * 1
        part.mul_(3)
        between = y * 1
        y.sub_(2)
        view(x).add_(part)
        return earlier, between, part * 1, y, part, view(x)

    assert_matches_eager(f, (sample(),))


@pytest.mark.parametrize(
    "copy",
    [
        lambda x: x.transpose(0, 1).reshape(-1),
        lambda x: x.transpose(0, 1).contiguous(),
        lambda x: x.double(),
        lambda x: x.to(torch.float32, copy=True),
        lambda x: torch.permute_copy(x, (1, 0, 2)),
        lambda x: x.sum(()).expand(2).clone(),
        lambda x: x.flip(()),
    ],
)
def test_a_write_to_a_copy_leaves_the_original(copy):
    assert_matches_eager(lambda x: (copy(x).add_(1), x * 1), (sample(),))


def test_out_variants_and_in_place_dtypes():
    def f(x, half):
        total, order = torch.empty(5, 6), torch.empty(0, dtype=torch.int64)
        torch.sum(x, 0, out=total)
        torch.argmax(x, 1, out=order)
        torch.add(x[0], 1, out=x[1])
        half += x[2]
        return total, order, x[3].clone().lt_(0), half

    assert_matches_eager(f, (sample(), torch.randn(5, 6).half()))


def test_in_place_changes_of_shape():
    def f(x):
        y = x + 1
        alias = y.view(20, 6)
        y.transpose_(0, 2).unsqueeze_(0).add_(1)
        return y, alias, x.clone().resize_(7, 3), (x * 2).resize_(130)[:120] + 1

    assert_matches_eager(f, (sample(),))


def test_a_write_through_another_dtype():
    def f(x):
        y = x.clone()
        y.view(torch.int32).bitwise_and_(0x7FFFFFFF)
        return y, (x * 2).view(torch.int16) + 1, (x * 2).view(torch.int64) + 1

    assert_matches_eager(f, (sample(),))


def test_views_of_an_input_follow_its_strides_at_each_call():
    other = torch.randn(6, 9, 4).permute(2, 1, 0)[:, 2:7]
    assert_matches_eager(
        lambda x: (x[1:, ::2].transpose(0, 2), x[0].expand(2, 5, 6)), (sample(),), more_inputs=[(other,)]
    )


def test_results_keep_gaps_and_broadcasts():
    def f(x):
        gapped = torch.empty_strided((4, 5), (12, 2)).copy_(x[..., 0])
        return (x + 1)[:, 0], x.sum(0, keepdim=True).expand(3, 5, 6), gapped

    assert_matches_eager(f, (sample(),))


@pytest.mark.parametrize(
    ("make", "strides"),
    [
        (lambda x: torch.empty([1, 2, 2, 1], memory_format=torch.channels_last), (4, 1, 2, 2)),
        (lambda x: torch.empty([1, 2, 2, 1, 3], memory_format=torch.channels_last_3d), (12, 1, 6, 6, 2)),
        (lambda x: torch.empty(x.shape, layout=torch.strided, device="cpu", pin_memory=False), (30, 6, 1)),
        (lambda x: torch.empty_like(x.permute(2, 0, 1), dtype=torch.int16), (1, 30, 6)),
        (lambda x: torch.empty_strided((2, 3), (1, 5)), (1, 5)),
        (lambda x: torch.empty_permuted((2, 3, 4), (2, 0, 1)), (3, 1, 6)),
    ],
)
def test_a_bare_empty_has_the_asked_strides(make, strides):
    x = sample()
    made, eager = convert(make, (x,), "cpu")(x), make(x)
    assert (made.shape, made.dtype, made.stride()) == (eager.shape, eager.dtype, strides)


def test_copies_cost_nothing_inside_a_graph():
    compiled = convert(lambda x: x.clone().contiguous().to(torch.float32, copy=True).sin().clone(), (sample(),))
    assert [node.op for node in compiled.imported.graph.nodes] == [Op.ELEMENTWISE]


def test_layouts_follow_the_example_and_eager():
    x = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    graph = assert_matches_eager(lambda x: x + 1, (x,)).imported.graph
    assert list(graph.layouts.values()) == [(0, 2, 3, 1)] * 2


def test_a_constant_made_in_forward_is_new_at_each_call():
    def f(x):
        table = torch.tensor([1.0, 2.0, 3.0])
        table[1:] += x
        return table, torch.tensor([4, 5])

    compiled = convert(f, (torch.ones(2),))
    compiled(torch.ones(2))[1].zero_()
    assert_same(compiled(torch.ones(2)), f(torch.ones(2)))


def test_only_written_buffers_become_arguments():
    class Cache(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("rows", torch.zeros(6, 3))
            self.register_buffer("scale", torch.full((3,), 2.0))

        def forward(self, position, row):
            self.rows.view(2, 3, 3)[1].index_copy_(0, position, row * self.scale)
            return self.rows.sum(0)

    calls = [(torch.tensor([i]), torch.randn(1, 3)) for i in (0, 2, 0)]
    imported = assert_matches_eager(Cache(), calls[0], more_inputs=calls[1:]).imported
    assert imported.boundary.mutated == ("b_rows",) and list(imported.parameters) == ["scale"]


def test_an_input_read_by_address_must_keep_its_layout():
    compiled = convert(lambda x: x.as_strided((3,), (2,)) + 1, (torch.randn(3, 3),))
    with pytest.raises(InputError, match="as_strided"):
        compiled(torch.randn(3, 3).t())


def test_decompositions_keep_a_gpu_model_on_its_device():
    with torch._subclasses.FakeTensorMode():
        x = torch.empty(3, 4, device="cuda")
    program = export(lambda x: (x.nanmean(0), torch.meshgrid(x.sum(0), x.sum(1), indexing="ij"), x.cpu()), (x,))
    assert [output.on_host for output in import_program(program).boundary.outputs] == [False, False, False, True]


def test_memory_outside_an_input_is_refused():
    with pytest.raises(UnsupportedError, match="outside the tensor"):
        convert(lambda x: x.as_strided((4,), (1,), 0) + 1, (torch.randn(8)[4:],))
