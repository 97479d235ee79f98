"""Depthwise convolution: channels along the lanes, and a strip of neighbouring pixels in registers.

A row of taps is written out for the whole strip, so each pixel is loaded once for all the outputs that it reaches.
"""

from __future__ import annotations

from truefuse.backends.cpu import tiles
from truefuse.backends.cpu.function import Function, with_result
from truefuse.backends.cpu.vectors import VectorWriter
from truefuse.engine.isa import Isa
from truefuse.ir import DType, Size, Var, sym
from truefuse.schedule import body
from truefuse.schedule.body import Load, Scalar
from truefuse.schedule.kernel import Contraction, Window, extent

_LONGEST_ROW = 15
_CHANNELS = 256
"""The most in a piece. Few strips of many channels would leave threads idle."""


def is_strided_image(kernel: Contraction) -> bool:
    """Whether `a` is an image in memory that nothing masks but the convolution's own padding."""
    if not kernel.windows or not isinstance(kernel.a, Load):
        return False
    inside = body.all_of(_inside(window, window.out, window.tap) for window in kernel.windows)
    return set(body.conjuncts(kernel.a.mask)) == set(body.conjuncts(inside))


def suits(kernel: Contraction) -> bool:
    if kernel.n or len(kernel.batch) != 1 or kernel.dtype.wide is not DType.F32 or not is_strided_image(kernel):
        return False
    assert isinstance(kernel.a, Load)
    last, (channel,) = kernel.windows[-1], kernel.batch
    if last.out not in kernel.m or (isinstance(last.tap, Var) and not _is_short(last.tap.extent)):
        return False
    return sym.coefficient_of(kernel.a.offset, channel) == 1 and sym.hint(channel.extent) >= 4


def render(kernel: Contraction, isa: Isa) -> Function:
    last, (channel,), writer = kernel.windows[-1], kernel.batch, VectorWriter(kernel, isa)
    out = last.out
    assert isinstance(out, Var)
    longest = 8 if isa.registers > 16 else 6
    length = tiles.even_length(out.extent, longest) if isinstance(out.extent, int) else longest
    strip = sym.loop_var("strip", sym.ceildiv(out.extent, length))
    sums = writer.reserve("sums", DType.F32, length * isa.lanes)
    group = sym.loop_var("group", sym.ceildiv(channel.extent, _CHANNELS))
    counters = (*(var for var in kernel.m if var is not out), strip, group)
    with writer.pieces(counters):
        first, count = tiles.stretch(writer, "first_pixel", strip, length, out.extent)
        left, width = tiles.stretch(writer, "first_channel", group, _CHANNELS, channel.extent)
        with writer.vector_loop(channel, left, left + width):
            for position, total in enumerate(_strip_sums(writer, kernel, strip * length, length)):
                writer.line(f"vstore_f32({writer.address(sums, position * isa.lanes)}, {total});")
            lane = channel - writer.variable("channel", writer.index(channel), channel.extent)
            with writer.loop(out, first, first + count):
                for store in with_result(kernel.stores, Load(sums, (out - first) * isa.lanes + lane, body.TRUE)):
                    writer.store(store)
    return Function.of("depthwise", kernel, writer, extent(counters))


def _strip_sums(writer: VectorWriter, kernel: Contraction, first: Size, length: int) -> list[str]:
    assert isinstance(kernel.a, Load)
    *others, last = kernel.windows
    moving = [var for var in (last.out, last.tap) if isinstance(var, Var)]
    totals = [writer.define("vf32", "{0}", "sum") for _ in range(length)]
    row_inside = body.all_of(_inside(window, window.out, window.tap) for window in others)
    with writer.loops(var for var in kernel.k if var not in moving), writer.block(f"if ({writer.value(row_inside)})"):
        for position, total in enumerate(totals):
            for tap in range(sym.hint(extent(moving[1:]))):
                at = dict(zip(moving, (first + position, tap)))
                pixel = Load(kernel.a.arg, sym.substitute(kernel.a.offset, at), _inside(last, first + position, tap))
                if pixel.mask is not body.FALSE:
                    weight = writer.vector(body.substitute(kernel.b, at))
                    writer.line(f"{total} = vfma({writer.vector(pixel)}, {weight}, {total});")
    return totals


def _inside(window: Window, out: Size, tap: Size) -> Scalar:
    return body.inside([out * window.stride + tap * window.dilation - window.before], [window.size])


def _is_short(taps: Size) -> bool:
    return isinstance(taps, int) and taps <= _LONGEST_ROW
