"""Operators on complex tensors: views, arithmetic and Fourier transforms."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from truefuse import ops
from truefuse.frontends.aten.memory import steps_of
from truefuse.frontends.aten.pairs import Complex, as_complex, complex_operands, packed
from truefuse.frontends.aten.promotion import as_value
from truefuse.frontends.aten.registry import BUILT_IN, TracedCall, converts, qualified
from truefuse.frontends.aten.schema import each, leaves
from truefuse.ir import DType, Node, Op, Size, Value, primitives, sym

with_complex = functools.partial(converts, on_complex=True)


def _part_by_part(name: str, data: Sequence[int] = (0,)) -> None:
    """Declares an operator that does to each part what it does to a real tensor. `data` are its complex arguments."""

    def converter(*arguments: Any, call: TracedCall, **options: Any) -> Any:
        real = BUILT_IN[qualified(name)]

        def run(part: str) -> Any:
            def take(x: Any) -> Any:
                return getattr(as_complex(x, call.dtype()), part)

            given = [each(take, x) if position in data else x for position, x in enumerate(arguments)]
            given = each(lambda x: x.real if isinstance(x, Complex) else x, given)
            return real.function(*given, **options, **({"call": call} if real.wants_call else {}))

        return Complex(run("real"), run("imag"))

    converter.__name__ = name.partition(".")[0]
    with_complex(name)(converter)


def _view_of_pairs(name: str) -> None:
    """Declares a view that carries the axis of pairs along, so that it can be written through."""

    def converter(x: Complex, *arguments: Any, call: TracedCall, **options: Any) -> Any:
        real = BUILT_IN[qualified(name)]
        given = each(lambda other: other.real if isinstance(other, Complex) else other, arguments)

        def run(part: Value) -> Any:
            return real.function(part, *given, **options, **({"call": call} if real.wants_call else {}))

        def lifted(position: int, like: Value) -> Complex:
            pairs = packed(x)
            for node in steps_of(lambda part: leaves(run(part))[position], x.real) if like.size != 0 else ():
                pairs = _with_pairs(node, pairs)
            return Complex.of(pairs) if like.size != 0 else Complex(like, like)

        results = run(x.real)
        return [lifted(*pair) for pair in enumerate(results)] if isinstance(results, list) else lifted(0, results)

    converter.__name__ = name.partition(".")[0]
    with_complex(name)(converter)


def _with_pairs(node: Node, pairs: Value) -> Value:
    shape = node.output.shape
    if node.op is Op.RESHAPE:
        return primitives.reshape(pairs, (*shape, 2))
    if node.op is Op.TRANSPOSE:
        return ops.transpose(pairs, (*node["perm"], len(shape)))
    return ops.view(pairs, (*shape, 2), lambda *i: (*primitives.index_at(node["at"], shape, i[:-1]), i[-1]))


_VIEWS = """
    alias detach lift_fresh view.default reshape _unsafe_view view_as reshape_as flatten.using_ints unflatten.int
    unsqueeze squeeze permute transpose.int t mT numpy_T movedim expand expand_as slice.Tensor select.int narrow
    split.Tensor split_with_sizes chunk unbind.int diagonal.default unfold prims.broadcast_in_dim
"""
_LINEAR = "cat stack repeat flip roll tril triu index.Tensor index_select gather neg sum mean cumsum"
for _name in _VIEWS.split():
    _view_of_pairs(_name)
for _name in _LINEAR.split():
    _part_by_part(_name)
for _name in ("slice_scatter", "select_scatter", "copy", "fill"):
    _part_by_part(_name, (0, 1))
for _name in ("index_put", "masked_fill"):
    _part_by_part(_name, (0, 2))
_part_by_part("where.self", (1, 2))
_part_by_part("scatter_add", (0, 3))


@with_complex("constant_pad_nd")
def constant_pad(x: Complex, widths: Sequence[Size], value: complex) -> Complex:
    pad = BUILT_IN["aten.constant_pad_nd"].function
    return Complex(pad(x.real, widths, complex(value).real), pad(x.imag, widths, complex(value).imag))


@with_complex("zeros", "zeros_like", "new_zeros", "empty", "empty_like", "new_empty", "empty_strided", "zero")
def zeros(*_: Any, call: TracedCall, **_options: Any) -> Complex:
    return as_complex(ops.zeros(call.shape(), call.dtype()), call.dtype())


@with_complex("ones", "ones_like", "new_ones")
def ones(*_: Any, call: TracedCall, **_options: Any) -> Complex:
    return full(1, call=call)


@with_complex("full", "full_like", "new_full", "scalar_tensor")
def full(*arguments: Any, call: TracedCall, **_options: Any) -> Complex:
    fill = as_complex(arguments[-1], call.dtype())
    return Complex(ops.broadcast_to(fill.real, call.shape()), ops.broadcast_to(fill.imag, call.shape()))


@with_complex("to", "_to_copy", "clone", "contiguous", "lift_fresh_copy", "prims.convert_element_type")
@with_complex("type_as", "resolve_conj", "resolve_neg", may_alias=True)
def copy_of(x: Complex | Value, *_: Any, call: TracedCall, **_options: Any) -> Complex | Value:
    if call.is_complex or not isinstance(x, Complex):
        return x if isinstance(x, Complex) and x.real.dtype is call.dtype() else as_complex(x, call.dtype())
    if call.dtype() is DType.BOOL:
        return ops.not_equal(x.real, 0) | ops.not_equal(x.imag, 0)
    return ops.cast(x.real, call.dtype())


@with_complex("sym_size.int")
def size(x: Complex, axis: int) -> Size:
    return x.real.shape[axis]


@with_complex("_assert_tensor_metadata")
def settled_by_tracing(*_: Any, **_options: Any) -> None:
    """Dtypes and layouts are fixed when the engine is built."""


with_complex("view_as_complex")(Complex.of)
with_complex("conj", "_conj", "conj_physical", "_conj_physical")(Complex.conjugate)


@with_complex("view_as_real")
def view_as_real(x: Complex) -> Value | None:
    return x.pairs


@with_complex("real")
def real_part(x: Complex) -> Value:
    return x.real


@with_complex("imag")
def imaginary_part(x: Complex) -> Value:
    return x.imag


@with_complex("complex")
def from_parts(real: Value, imag: Value) -> Complex:
    return Complex(real, imag)


@with_complex("polar")
def polar(size: Value, angle: Value) -> Complex:
    return Complex(size * ops.cos(angle), size * ops.sin(angle))


with_complex("abs", "prims.abs")(Complex.modulus)
with_complex("angle")(Complex.angle)


@with_complex("eq", "prims.eq")
def equal(a: Any, b: Any) -> Value:
    x, y = complex_operands(_widest(a, b), a, b)
    return ops.equal(x.real, y.real) & ops.equal(x.imag, y.imag)


@with_complex("ne", "prims.ne")
def not_equal(a: Any, b: Any) -> Value:
    return ~equal(a, b)


def _widest(*operands: Any) -> DType:
    """The type in which these are compared. As in eager, a tensor with axes counts before one without."""
    parts = [x.real if isinstance(x, Complex) else x for x in operands]
    floats = [x for x in parts if isinstance(x, Value) and x.dtype.is_float]
    return max(floats, key=lambda x: (x.ndim > 0, x.dtype.itemsize)).dtype.wide if floats else DType.F32


@with_complex("var.correction")
def variance(x: Complex, *arguments: Any, call: TracedCall, **options: Any) -> Value:
    real = BUILT_IN["aten.var"]
    extra = {"call": call} if real.wants_call else {}
    return real.function(x.real, *arguments, **options, **extra) + real.function(x.imag, *arguments, **options, **extra)


@with_complex("std.correction")
def deviation(x: Complex, *arguments: Any, call: TracedCall, **options: Any) -> Value:
    return ops.sqrt(variance(x, *arguments, call=call, **options))


@with_complex("add")
def add(a: Any, b: Any, alpha: Any = 1, *, call: TracedCall) -> Complex:
    x, y, factor = complex_operands(call.dtype(), a, b, alpha)
    return x + (y if alpha == 1 else y * factor)


@with_complex("sub")
def sub(a: Any, b: Any, alpha: Any = 1, *, call: TracedCall) -> Complex:
    return add(a, -as_complex(b, call.dtype()), alpha, call=call)


@with_complex("mul")
def mul(a: Any, b: Any, *, call: TracedCall) -> Complex:
    return operator.mul(*complex_operands(call.dtype(), a, b))


@with_complex("div.Tensor", "div.Scalar")
def div(a: Any, b: Any, *, call: TracedCall) -> Complex:
    x, y = complex_operands(call.dtype(), a, b)
    length = y.modulus()
    turned = x * Complex(y.real / length, -y.imag / length)
    return Complex(turned.real / length, turned.imag / length)


def _bilinear(product: Callable[[Value, Value], Value], a: Complex, b: Complex) -> Complex:
    return Complex(product(a.real, b.real) - product(a.imag, b.imag), product(a.real, b.imag) + product(a.imag, b.real))


@with_complex("matmul", "mm", "bmm", "mv", "dot")
def matmul(a: Complex, b: Complex) -> Complex:
    return _bilinear(ops.matmul, a, b)


def _normalised(x: Value, sizes: Sequence[Size], mode: int, dtype: DType) -> Value:
    count = as_value(sym.product(sizes), x.dtype)
    return ops.cast((x, x / ops.sqrt(count), x / count)[mode], dtype)


def _spectrum(
    x: Complex | Value, axes: Sequence[int], mode: int, dtype: DType, inverse: bool = False, onesided: bool = False
) -> Complex:
    real, imag = (ops.widen(x.real), ops.widen(x.imag)) if isinstance(x, Complex) else (ops.widen(x), None)
    # Eager's FFT keeps every digit, whether or not products may be rounded to TF32.
    parts = ops.dft(real, imag, axes, inverse, onesided, exact=True)
    return Complex(*(_normalised(part, [real.shape[axis] for axis in axes], mode, dtype) for part in parts))


@with_complex("_fft_c2c")
def fft(x: Complex, axes: Sequence[int], mode: int, forward: bool, *, call: TracedCall) -> Complex:
    return _spectrum(x, axes, mode, call.dtype(), inverse=not forward) if axes else Complex(x.real, x.imag)


@with_complex("_fft_r2c")
def real_fft(x: Value, axes: Sequence[int], mode: int, onesided: bool, *, call: TracedCall) -> Complex:
    return _spectrum(x, axes, mode, call.dtype(), onesided=onesided)


@with_complex("_fft_c2r")
def inverse_real_fft(x: Complex, axes: Sequence[int], mode: int, length: Size, *, call: TracedCall) -> Value:
    signal = ops.inverse_real_dft(ops.widen(x.real), ops.widen(x.imag), axes, length, exact=True)
    return _normalised(signal, [signal.shape[axis] for axis in axes], mode, call.dtype())
