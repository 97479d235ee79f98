"""Takes the dequantised operands of a matmul or a convolution apart, into levels, zero points and scales."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from truefuse.ir import DType, Node, Op, Shape, Value, primitives, sym
from truefuse.ir.graph import VIEW_OPS, emit
from truefuse.ir.quantized import is_dequantized
from truefuse.passes.rewrite import is_fn, number

LONGEST_SUM = 1 << 15
"""So many products of levels up to 255 fit in 32 bits."""


@dataclass(frozen=True)
class Factor:
    """The tensor that holds `value[at]`, where `at` is a formula in its own indices."""

    value: Value
    at: Shape

    @staticmethod
    def of(value: Value, at: Shape | None = None) -> Factor:
        """Looks through the views that `value` is made by."""
        at = primitives.axis_indices(value.shape) if at is None else at
        while only_moves(node := value.node):
            value, at = node.inputs[0], index_in_operand(node, at)
        return Factor(value, at)

    @property
    def literal(self) -> float | None:
        return number(self.value)

    def read_at(self, shape: Shape, at: Shape) -> Factor:
        """A factor of a tensor of `shape`, at a position `at` in that."""
        return replace(self, at=primitives.index_at(self.at, shape, at))

    def spread(self, dtype: DType, shape: Shape) -> Value:
        """Casts ahead of the broadcast, or the whole of that would be stored as a weight."""
        if self.literal is not None:
            return primitives.full(shape, self.literal, dtype)
        return primitives.view(primitives.cast(self.value, dtype), shape, lambda *_: self.at)


@dataclass(frozen=True)
class Dequantized:
    """A tensor that is its levels, less `zero`, times each of the `scales`.

    The levels are the tensor `stored`, through the views in `moves`.
    """

    stored: Value
    moves: tuple[Node, ...] = ()
    zero: Factor | None = None
    scales: tuple[Factor, ...] = ()

    @property
    def shape(self) -> Shape:
        return self.moves[-1].output.shape if self.moves else self.stored.shape

    def moved(self, x: Value) -> Value:
        """`x`, which has the shape of `stored`, through the same views."""
        for view in self.moves:
            x = emit(view.op, [x], [(x.dtype, view.output.shape)], **view.attrs).output
        return x

    def centred(self, dtype: DType) -> Value:
        """The levels less the zero point."""
        levels = self.moved(primitives.cast(self.stored, dtype))
        return levels if self.zero is None else levels - self.zero.spread(dtype, self.shape)


def dequantized(value: Value) -> Dequantized | None:
    """It makes no nodes."""
    node = value.node
    if only_moves(node):
        inner = dequantized(node.inputs[0])
        return inner and _through(node, inner)
    if value.dtype in (DType.I8, DType.U8) or value.dtype.is_float8:
        return Dequantized(value)
    if not is_dequantized(value) or (inner := dequantized(node.inputs[0])) is None:
        return None
    if is_fn(value, "cast"):
        is_whole = inner.stored.dtype.is_integer and not inner.scales
        keeps_all = value.dtype.is_float or (value.dtype.is_integer and is_whole and not value.dtype.is_unsigned)
        return inner if keeps_all else None
    if is_fn(value, "mul") and value.dtype.is_float:
        return replace(inner, scales=(*inner.scales, Factor.of(node.inputs[1])))
    if is_fn(value, "sub") and inner.stored.dtype.is_integer and not inner.scales and inner.zero is None:
        zero = Factor.of(node.inputs[1])
        if zero.literal == 0:
            return inner
        return replace(inner, zero=zero) if _is_level(zero.value, inner.stored.dtype) else None
    return None


def after_the_sum(product: Node, operand: int, factors: Sequence[Factor]) -> list[Factor]:
    """Factors of one operand of a product, as factors of its result. They must not move along the sum."""
    at, _ = _operand_at_result(product, operand)
    return [factor.read_at(product.inputs[operand].shape, at) for factor in factors]


def moves_along_the_sum(product: Node, operand: int, factors: Sequence[Factor]) -> bool:
    _, summed = _operand_at_result(product, operand)
    moving = sym.variables(*summed) - sym.symbols(*summed)
    return any(x.literal is None and sym.variables(*x.at) & moving for x in after_the_sum(product, operand, factors))


def _operand_at_result(product: Node, operand: int) -> tuple[Shape, Shape]:
    """An operand's index in terms of the result's and of the summed indices, and those."""
    shape = product.inputs[operand].shape
    if product.op is Op.CONV:
        sample, channel, *_ = primitives.axis_indices(product.output.shape)
        summed = sym.indices("summed", shape[1:])
        at = (channel if operand else sample, *summed)
    else:
        *batch, row, column = primitives.axis_indices(product.output.shape)
        summed = sym.indices("summed", product.inputs[0].shape[-1:])
        at = (*batch[: len(shape) - 2], *summed, column) if operand else (*batch, row, *summed)
    return at, tuple(summed)


def summed_length(product: Node) -> int:
    weight = product.inputs[1]
    return sym.hint(sym.product(weight.shape[1:]) if product.op is Op.CONV else weight.shape[-2])


def on_operands(product: Node, a: Value, b: Value, dtype: DType) -> Value:
    """The same matmul or convolution of other operands, summed in `dtype`."""
    return emit(product.op, [a, b], [(dtype, product.output.shape)], **product.attrs).output


def only_moves(node: Node) -> bool:
    return node.op in VIEW_OPS and node.attrs.get("fill") is None


def _through(view: Node, inner: Dequantized) -> Dequantized:
    at = index_in_operand(view, primitives.axis_indices(view.output.shape))
    zero = inner.zero and inner.zero.read_at(inner.shape, at)
    return Dequantized(
        inner.stored, (*inner.moves, view), zero, tuple(x.read_at(inner.shape, at) for x in inner.scales)
    )


def index_in_operand(view: Node, at: Shape) -> Shape:
    if view.op is Op.VIEW:
        return primitives.index_at(view["at"], view.output.shape, at)
    return primitives.operand_index(view, at)


def _is_level(zero: Value, dtype: DType) -> bool:
    if (literal := number(zero)) is not None:
        return literal % 1 == 0 and dtype.lowest <= literal <= dtype.highest
    while zero.dtype.itemsize > 1 and (only_moves(zero.node) or is_fn(zero, "cast")):
        zero = zero.node.inputs[0]
    return zero.dtype is dtype
