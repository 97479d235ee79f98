"""PyTorch's tensors as sources of weights, which are packed on the device that will use them."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from truefuse.frontends.aten.meta import TORCH_DTYPES, TensorMeta, dtype_of, from_numpy, real_pairs, to_numpy
from truefuse.ir import DType, Node, Op, sym
from truefuse.torch_internals.modes import without_modes
from truefuse.weights import Block, Home, LazySource
from truefuse.weights.memory import ALIGNMENT
from truefuse.weights.packer import Packer
from truefuse.weights.sources import Grid, indexed

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_PARTLY_SUPPORTED = (DType.U16, DType.U32, DType.U64)
_ARITHMETIC: dict[str, Callable[..., torch.Tensor]] = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "div": torch.div,
    "neg": torch.neg,
    "sqrt": torch.sqrt,
    "abs": torch.abs,
    "lt": torch.lt,
}
"""Those that IEEE 754 defines to the last bit."""


@contextlib.contextmanager
def _plainly() -> Iterator[None]:
    """Whatever the caller is tracing or recording."""
    with without_modes(), torch.no_grad():
        yield


class TensorPacker(Packer):
    """Rearranges, casts, scales, sums levels and checks ranges in PyTorch. The interpreter runs any other node."""

    def __init__(self, parameters: Mapping[str, ArrayLike], home: Home) -> None:
        super().__init__(parameters, home)
        self.device = torch.device(home.name)

    def run(self, node: Node, operands: Sequence[Any]) -> Sequence[Any]:
        with _plainly():
            if (result := self._on_device(node, operands)) is not None:
                return [result]
            return super().run(node, [to_numpy(x) if isinstance(x, torch.Tensor) else x for x in operands])

    def working(self) -> contextlib.AbstractContextManager[None]:
        return _plainly()

    def placed(self, array: Any) -> torch.Tensor:
        if isinstance(array, torch.Tensor):
            return array
        distinct = array[tuple(slice(None) if stride else slice(1) for stride in array.strides)]
        return from_numpy(distinct).to(self.device).expand(array.shape)

    def source(self, array: torch.Tensor) -> TensorSource:
        return TensorSource(array)

    def write(self, block: Block, array: Any) -> None:
        if not isinstance(array, torch.Tensor):
            super().write(block, array)
        elif block.size:
            with _plainly():
                self._words_in(block, array).copy_(_words(array))

    def matches(self, block: Block, array: Any) -> bool:
        if not (isinstance(array, torch.Tensor) and block.size):
            return not block.size or super().matches(block, array)
        with _plainly():
            return torch.equal(self._words_in(block, array), _words(array))

    def borrow(self, name: str, array: Any) -> Block | None:
        source = self.parameters[name]
        if not (isinstance(source, TensorSource) and isinstance(array, torch.Tensor) and array.numel()):
            return None
        is_own = array.untyped_storage().data_ptr() == source.tensor.untyped_storage().data_ptr()
        if is_own and array.device == source.tensor.device and array.is_contiguous():
            return None if array.data_ptr() % ALIGNMENT else Block(self.home, array.data_ptr(), array.nbytes, array)
        return None

    def finish(self) -> None:
        if self.device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
            torch.cuda.current_stream(self.device).synchronize()

    def _on_device(self, node: Node, operands: Sequence[Any]) -> torch.Tensor | None:
        if not node.outputs or any(x.dtype in _PARTLY_SUPPORTED for x in (*node.inputs, *node.outputs)):
            return None
        if node.op is Op.PARAMETER and isinstance(source := self.parameters[node["name"]], TensorSource):
            return real_pairs(source.tensor).resolve_neg().to(self.device)
        if not any(isinstance(x, torch.Tensor) for x in operands):
            return None
        shape = tuple(map(sym.hint, node.output.shape))
        if node.output.dtype.is_float8 and node.op in (Op.VIEW, Op.CONCAT):
            return self._moved_as_bytes(node, operands)
        match node.op:
            case Op.RESHAPE:
                return operands[0].reshape(shape)
            case Op.TRANSPOSE:
                return operands[0].permute(node["perm"])
            case Op.CONCAT:
                return _concatenated(list(map(self.placed, operands)), node["axis"], shape)
            case Op.VIEW:
                return self._view(node, operands[0], shape)
            case Op.ELEMENTWISE if node["fn"] == "where" and not node.output.dtype.is_float8:
                condition, x, y = map(self.placed, operands)
                return torch.where(condition, x, y)
            case Op.ELEMENTWISE if node.inputs[0].dtype.is_float:
                return self._elementwise(node, operands)
            case Op.ELEMENTWISE if node["fn"] == "cast" and node.output.dtype in (DType.I32, DType.F32):
                return operands[0].to(TORCH_DTYPES[node.output.dtype])
            case Op.REDUCE if node["combine"] == "add" and node["axes"] and node.output.dtype is DType.I32:
                return operands[0].sum(node["axes"], keepdim=True, dtype=torch.int32)
            case Op.REDUCE if node["combine"] == "max" and node["axes"] and operands[0].numel():
                return operands[0].amax(node["axes"], keepdim=True)
        return None

    def _moved_as_bytes(self, node: Node, operands: Sequence[Any]) -> torch.Tensor | None:
        """PyTorch has few kernels for 8-bit floats."""
        dtype, attrs = node.output.dtype, dict(node.attrs)
        if attrs.get("fill") is not None:
            attrs["fill"] = int(np.array(attrs["fill"], dtype.numpy).view(np.uint8))
        as_bytes = Node(node.op, node.inputs, attrs, [(DType.U8, node.output.shape)])
        result = self._on_device(as_bytes, [_words(self.placed(x)) for x in operands])
        return None if result is None else result.view(TORCH_DTYPES[dtype])

    def _view(self, node: Node, x: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor | None:
        if (affine := self.interpreter.affine_view(node, tuple(x.shape))) is not None:
            (start, slopes), strides = affine, np.array(x.stride(), np.int64)
            if ((steps := strides @ slopes) >= 0).all():
                return x.as_strided(shape, steps.tolist(), int(x.storage_offset()) + int(strides @ start))
        if not (x.numel() and x.ndim):
            return None
        indices = [self.placed(index) for index in self.interpreter.formula(node.output, node["at"])]
        inside = [(index >= 0) & (index < size) for index, size in zip(indices, x.shape)]
        taken = x[tuple(index * is_inside for index, is_inside in zip(indices, inside))]
        if node["fill"] is not None:
            fill = self.placed(np.array(node["fill"], node.output.dtype.numpy))
            for is_inside in inside:
                taken = torch.where(is_inside, taken, fill)
        return taken.expand(shape)

    def _elementwise(self, node: Node, operands: Sequence[Any]) -> torch.Tensor | None:
        given, dtype = node.inputs[0].dtype, node.output.dtype
        if node["fn"] == "cast" and dtype.is_float8 and given is not dtype:
            # PyTorch's versions differ in what they make of a number past the range.
            x = operands[0].float()
            return x.to(TORCH_DTYPES[dtype]) if bool((x.abs() <= dtype.largest).all()) else None
        if node["fn"] == "cast" and dtype.is_float:
            # The interpreter rounds float64 to a 16-bit type by way of float32.
            x = operands[0].float() if given is DType.F64 and dtype.is_half else operands[0]
            return x.to(TORCH_DTYPES[dtype])
        if (function := _ARITHMETIC.get(node["fn"])) is None:
            return None
        return function(*(self.placed(x).to(TORCH_DTYPES[given.wide]) for x in operands)).to(TORCH_DTYPES[dtype])

    def _words_in(self, block: Block, like: torch.Tensor) -> torch.Tensor:
        """The block's own memory, as integers of the width and shape of `like`."""
        if self.device.type == "cpu":
            held = torch.from_numpy(block.read())
        else:
            interface = {"version": 2, "data": (block.address, False), "shape": (block.size,), "typestr": "|u1"}
            held = torch.as_tensor(types.SimpleNamespace(__cuda_array_interface__=interface), device=self.device)
        assert held.data_ptr() == block.address
        return held.view(_WORDS[like.itemsize]).view(like.shape)


class TensorSource(LazySource):
    """A tensor on any device, as the IR holds it: a complex one comes as pairs."""

    packer = TensorPacker

    def __init__(self, tensor: torch.Tensor) -> None:
        held = TensorMeta.of(tensor).real
        super().__init__(dtype_of(held.dtype).numpy, tuple(map(int, held.shape)))
        with _plainly():
            self.tensor = tensor.detach()

    def read(self) -> np.ndarray:
        with _plainly():
            return to_numpy(self.tensor)

    def part(self, grid: Grid) -> np.ndarray:
        with _plainly():
            return to_numpy(indexed(_words(real_pairs(self.tensor).resolve_neg()), grid)).view(self.dtype)

    @property
    def identity(self) -> Hashable:
        x = self.tensor
        return x.device, x.data_ptr(), x.dtype, x.shape, x.stride(), x.is_conj(), x.is_neg()


def _words(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(_WORDS[tensor.itemsize])


def _concatenated(parts: Sequence[torch.Tensor], axis: int, shape: tuple[int, ...]) -> torch.Tensor:
    """Laid out as the largest part is, so that transposed parts are not turned round here and again when stored."""
    largest = max(parts, key=torch.Tensor.numel)
    if largest.shape == shape:
        return largest
    result = torch.empty_permuted(shape, TensorMeta.of(largest).order, dtype=largest.dtype, device=largest.device)
    for place, part in zip(result.split([part.shape[axis] for part in parts], axis), parts):
        place.copy_(part)
    return result
