"""Complex tensors, which the IR holds as real ones with a last axis of two, as `torch.view_as_real` lays them out."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from truefuse import ops
from truefuse.ir import Op, Value


@dataclass(frozen=True)
class Complex:
    """`pairs` is the real tensor that the parts were taken from, if there is one."""

    real: Value
    imag: Value
    pairs: Value | None = None

    @staticmethod
    def of(pairs: Value) -> Complex:
        node = pairs.node
        is_joined = node.op is Op.CONCAT and node["axis"] == pairs.ndim - 1
        real, imag = node.inputs if is_joined else ops.split(pairs, (1, 1), -1)
        return Complex(ops.squeeze(real, -1), ops.squeeze(imag, -1), pairs)

    def __add__(self, other: Complex) -> Complex:
        return Complex(self.real + other.real, self.imag + other.imag)

    def __neg__(self) -> Complex:
        return Complex(-self.real, -self.imag)

    def __mul__(self, other: Complex) -> Complex:
        return Complex(self.real * other.real - self.imag * other.imag, self.real * other.imag + self.imag * other.real)

    def conjugate(self) -> Complex:
        return Complex(self.real, -self.imag)


def packed(result: Any) -> Any:
    """A complex result as its pairs, and any other as it is."""
    if not isinstance(result, Complex):
        return result
    if result.pairs is not None:
        return result.pairs
    shape = ops.broadcast_shapes(result.real.shape, result.imag.shape)
    return ops.stack([ops.broadcast_to(part, shape) for part in (result.real, result.imag)], -1)
