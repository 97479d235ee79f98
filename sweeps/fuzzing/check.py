"""Builds a program's engine with no verification and no fallback, and compares it with eager PyTorch."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import random
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from sweeps.fuzzing.program import Program
from truefuse.backends import backend_for
from truefuse.backends.base import Options
from truefuse.build.lower import lower, pack_weights
from truefuse.dynamo.boundary import EngineCall, InterpreterCall
from truefuse.engine import Engine
from truefuse.engine.isa import ISAS, host_features
from truefuse.engine.plan import Target
from truefuse.frontends.aten import Imported, ImportOptions, Weight, import_graph

DEVICES = ("cpu", "cuda", "triton", "numpy")
"""Besides real devices: the GPU kernels in Triton's interpreter, and the imported graph in the IR's."""

_MARGIN = 6
"""How many times the measured effect of rounding an error may be."""


class Mismatch(AssertionError):
    """`aspect` is what differs, such as "values" or "strides"."""

    def __init__(self, aspect: str, detail: str) -> None:
        super().__init__(f"wrong {aspect}: {detail}")
        self.aspect = aspect


class Untraceable(Exception):
    """PyTorch itself cannot run or trace the program, so it says nothing about truefuse."""


@torch.no_grad()
def check(program: Program, device: str, variant: int = 0) -> None:
    """Raises if the engine cannot be built or differs. `variant` varies the trace, instruction set and tiles."""
    place = "cuda" if device == "cuda" else "cpu"
    given = [line.name for line in program.of_kind("given")]
    try:
        expected = [_Expectation(program, setting, place) for setting in range(program.settings)]
        trace = _Trace(program, place, as_exported=variant % 3 != 2, bounded=variant % 7 < 4)
    except Exception as error:
        raise Untraceable(f"{type(error).__name__}: {error}") from error
    call = _build(import_graph(trace.module, trace.weights, ImportOptions(trace.ranges)), device, variant)
    for setting, expectation in enumerate(expected):
        arguments = program.arguments(setting, place)
        if trace.holds_at(arguments):
            inputs = [arguments[name] for name in given]
            got = [*call(*inputs), *inputs]
            names = [*program.outputs, *given]
            for name, tensor in zip(names, got, strict=True):
                try:
                    expectation.compare(name, tensor)
                except Mismatch as mismatch:
                    if place == "cpu" or mismatch.aspect != "values":
                        raise
                    # PyTorch's GPU kernels have faults of their own, such as a float32 sixth in a float64 hardswish.
                    _Expectation(program, setting, "cpu").compare(name, tensor.cpu())
            if setting == 0 and trace.agrees_with(expectation.values):
                _compare_memory(names, got, [expectation.values[name] for name in names], trace.shared)


class _Expectation:
    """Eager's values, and how far two runs with rounding errors added stray from them."""

    def __init__(self, program: Program, setting: int, device: str) -> None:
        self.setting, noise = setting, torch.Generator().manual_seed(0)
        # NNPACK transforms whole tiles, and so spreads a NaN to outputs that do not depend on it.
        with (
            torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
            torch.backends.mkldnn.flags(enabled=False),
            torch.backends.nnpack.flags(enabled=False),
        ):
            self.values = program.run(program.arguments(setting, device))
            runs = 2 if any(line.rounds for line in program.lines) else 0
            self.disturbed = [program.run(program.arguments(setting, device), noise) for _ in range(runs)]
        self.rounding = {line.name for line in program.lines if line.rounds}

    def compare(self, name: str, got: torch.Tensor) -> None:
        want, where = self.values[name], f"{name} at the sizes numbered {self.setting}"
        if (got.shape, got.dtype) != (want.shape, want.dtype):
            raise Mismatch("type", f"{where} is {got.dtype}{list(got.shape)}, not {want.dtype}{list(want.shape)}")
        if not want.numel():
            return
        allowed, wrong = 0.0, got != want
        if want.is_floating_point():
            gaps = [_gap(run[name], want) for run in self.disturbed]
            strays = [gap.nan_to_num(0, 0).max().item() for gap in gaps]
            # A few elements are a small sample of the noise, and a 16-bit result may round it away.
            allowed = max(strays, default=0) * _MARGIN * (1 + 8 / math.sqrt(want.numel()))
            if self.rounding and want.itemsize == 2:
                allowed += torch.finfo(want.dtype).eps * 2 * want.nan_to_num(0, 0, 0).abs().max().item()
            wrong = ~(_gap(got, want) <= allowed)
            # An infinity times what rounds to about zero can be either infinity, or NaN.
            for gap in gaps:
                wrong &= gap.isfinite()
        if wrong.any():
            at = tuple(wrong.nonzero()[0].tolist())
            found = f"{got[at].item()} at {at}, not {want[at].item()} ± {allowed:.3g}"
            raise Mismatch("values", f"{where} has {int(wrong.sum())} of {want.numel()} wrong, such as {found}")


def _gap(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return torch.where((a == b) | (a.isnan() & b.isnan()), 0, a.double() - b.double()).abs()


class _Trace:
    """The program as ATen nodes: those that export gives, or the lower ones that `torch.compile` does."""

    def __init__(self, program: Program, device: str, as_exported: bool, bounded: bool) -> None:
        arguments, self.env = program.arguments(0, device), ShapeEnv(duck_shape=False)
        self.sizes = {line.name: self._symbol(line.name, arguments[line.name]) for line in program.of_kind("sizes")}
        self.symbols = {name: size.node.expr for name, size in self.sizes.items()}
        self.ranges = {}
        for line in program.of_kind("sizes"):
            values = [line.evaluate({}, setting) for setting in range(program.settings)]
            self.ranges[self.symbols[line.name].name] = min(*values, 1), max(values) if bounded else math.inf, values[0]
        lines = program.of_kind("given", "weight")

        def empty(shape: Sequence[Any], dtype: str, order: Sequence[int] = (), **contents: Any) -> torch.Tensor:
            return torch.empty_permuted(
                shape, order or [*range(len(shape))], dtype=getattr(torch, dtype), device=device
            )

        def function(*tensors: torch.Tensor) -> list[torch.Tensor]:
            self.traced = program.run({line.name: tensor for line, tensor in zip(lines, tensors)})
            return [self.traced[name] for name in program.outputs]

        with FakeTensorMode(shape_env=self.env):
            fakes = [eval(line.expression, {"given": empty, "weight": empty, **self.sizes}) for line in lines]
        self.module: fx.GraphModule = make_fx(function, tracing_mode="symbolic", pre_dispatch=as_exported)(*fakes)
        nodes = self.module.graph.find_nodes(op="placeholder")
        self.weights = {
            node.name: Weight(line.name, arguments[line.name], literal=zlib.crc32(line.name.encode()) % 4 == 0)
            for node, line in zip(nodes, lines)
            if line.kind == "weight"
        }
        self.shared = {_storage(self.traced[line.name]) for line in lines if line.kind == "weight"}
        self.shared = {name for name in program.outputs if _storage(self.traced[name]) in self.shared}
        self.guards = [guard.expr for guard in self.env.guards]

    def holds_at(self, arguments: Mapping[str, Any]) -> bool:
        """Whether what tracing assumed is true of these sizes."""
        values = {symbol: arguments[name] for name, symbol in self.symbols.items()}
        # PyTorch's symbolic functions assert what it takes for granted, such as that a size is not zero.
        with contextlib.suppress(AssertionError, ZeroDivisionError):
            return all(guard.subs(values) == True for guard in self.guards)  # noqa: E712
        return False

    def agrees_with(self, values: Mapping[str, Any]) -> bool:
        """PyTorch's account of strides and views while tracing is not always what its kernels do."""
        names = [name for name, value in values.items() if torch.is_tensor(value)]
        real, fake = ([scope[name] for name in names] for scope in (values, self.traced))
        return list(map(_strides, real)) == list(map(_strides, fake)) and _owners(real) == _owners(fake)

    def _symbol(self, name: str, value: int) -> torch.SymInt:
        symbol = self.env.create_symbol(value, ConstantSource(name), DimDynamic.DYNAMIC)
        return self.env.create_symintnode(symbol, hint=value)


def _build(imported: Imported, device: str, variant: int) -> Callable[..., list[Any]]:
    if device == "numpy":
        return InterpreterCall(imported)
    options = Options(tf32=False, effort=0)

    def pick(found: Sequence[Any]) -> Any:
        return found[0] if variant % 2 == 0 else random.Random(variant).choice(found)

    if device == "triton":
        from tests.cuda.interpreted import InterpretedBackend, executor

        lowered = lower(imported.graph, InterpretedBackend(("sm_90", "sm_90", "sm_89")[variant % 5 % 3], pick), options)
        weights = pack_weights(lowered.folding, imported.parameters)
        # Its memory is the host's.
        engine = Engine(dataclasses.replace(lowered.plan, target=Target("cpu", "interpreter")), weights)
        engine.executor = executor(engine.plan, lowered, weights)
        return EngineCall(imported.boundary, engine)
    if device == "cuda":
        from truefuse.backends.cuda import backend

        every = backend.candidates
        with mock.patch.object(backend, "candidates", lambda *args: [pick(found := every(*args)), *found]):
            lowered = lower(imported.graph, backend_for(device), options)
    else:
        usable = [isa.name for isa in ISAS.values() if host_features().issuperset(isa.features)]
        lowered = lower(
            imported.graph, backend_for(device, arch=usable[(0, 1, 0, 1, 2)[variant % 5] % len(usable)]), options
        )
    return EngineCall(imported.boundary, Engine(lowered.plan, pack_weights(lowered.folding, imported.parameters)))


def _compare_memory(
    names: Sequence[str], got: Sequence[torch.Tensor], want: Sequence[torch.Tensor], of_weights: set[str]
) -> None:
    """An engine gives copies of its weights, where eager gives views."""
    names, got, want = zip(*(row for row in zip(names, got, want) if row[0] not in of_weights), strict=True)
    for name, a, b in zip(names, got, want):
        if _strides(a) != _strides(b):
            raise Mismatch("strides", f"{name} has {a.stride()}, not {b.stride()}")
    if _owners(got) != _owners(want):
        raise Mismatch("aliasing", f"{names} share memory as {_owners(got)}, not {_owners(want)}")


def _hint(size: Any) -> Any:
    return size.node.hint if isinstance(size, torch.SymInt) else size


def _strides(x: torch.Tensor) -> list[int]:
    sizes = list(map(_hint, x.shape))
    return [_hint(stride) for stride, size in zip(x.stride(), sizes) if size > 1 and all(sizes)]


def _storage(x: torch.Tensor) -> int:
    return x.untyped_storage()._cdata


def _owners(tensors: Sequence[torch.Tensor]) -> list[int | None]:
    storages = [_storage(x) if all(map(_hint, x.shape)) else None for x in tensors]
    return [storage and storages.index(storage) for storage in storages]
