import pytest
import torch
from torch import nn

import truefuse
from tests.aten.harness import assert_matches_eager
from tests.ops.tables import draw
from truefuse import ops
from truefuse.errors import GraphError

NETWORKS = {
    "lstm": lambda: nn.LSTM(3, 4, 2, bidirectional=True, batch_first=True),
    "projected_lstm": lambda: nn.LSTM(3, 5, 2, bias=False, proj_size=2),
    "gru": lambda: nn.GRU(3, 4, 2, bidirectional=True),
    "tanh": lambda: nn.RNN(3, 4, bias=False),
    "relu": lambda: nn.RNN(3, 4, nonlinearity="relu", bidirectional=True),
}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("steps", [3, 40], ids=["unrolled", "looped"])
@pytest.mark.parametrize("name", NETWORKS)
def test_networks(name, steps):
    network = NETWORKS[name]().eval()
    assert_matches_eager(network, (draw(2, steps, 3) if network.batch_first else draw(steps, 2, 3),))


@pytest.mark.parametrize("cell", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_cells(cell):
    h = draw(2, 4)
    assert_matches_eager(cell(3, 4), (draw(2, 3), (h, h.cos()) if cell is nn.LSTMCell else h))


def test_weights_of_the_wrong_size_are_refused():
    x, h, weight = (ops.zeros(shape, ops.DType.F32) for shape in [(3, 2, 4), (2, 4), (9, 4)])
    with pytest.raises(GraphError, match="4 gates of width 4"):
        ops.lstm(x, h, h, ops.CellWeights(weight, weight))


@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_a_verified_build_keeps_the_gates_whole():
    network, x = nn.LSTM(3, 5, proj_size=2).eval(), draw(2, 2, 3)
    compiled = truefuse.compile(network, [x], require_full_compilation=True)
    assert truefuse.report(compiled).verified
    torch.testing.assert_close(compiled(x), network(x))


@pytest.mark.gpu
def test_fused_cells():
    def program(a, b, h):
        lstm = torch.ops.aten._thnn_fused_lstm_cell(a, b, h[:, :3], a[0], b[1])
        return lstm[:2], torch.ops.aten._thnn_fused_gru_cell(a, b, h)[0]

    assert_matches_eager(program, (draw(2, 12), draw(2, 12).cos(), draw(2, 4)), "cuda")


def test_compiled(device):
    class Both(nn.Module):
        def __init__(self):
            super().__init__()
            self.looped, self.unrolled = nn.LSTM(3, 4, bidirectional=True), nn.GRU(8, 4)

        def forward(self, x):
            y, state = self.looped(x)
            return self.unrolled(y[:2]), state

    with torch.backends.cudnn.flags(enabled=False):
        assert_matches_eager(Both().eval(), (draw(40, 2, 3),), device)
