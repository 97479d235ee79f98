"""Two ways to make a program's engine, both without fallback: as a user does, and from the nodes of a bare trace."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import random
import re
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

import truefuse
from tests.support.interpreter_call import InterpreterCall
from tests.sweeps.fuzzing.expectation import hint, owners, strides
from tests.sweeps.fuzzing.program import IN_PLACE, Call, Line, Program
from truefuse.backends import backend_for
from truefuse.backends.base import Options
from truefuse.backends.cpu import backend as cpu_backend
from truefuse.backends.cpu import target as cpu_target
from truefuse.engine import Engine
from truefuse.engine.cpu import isa
from truefuse.engine.format.plan import Target
from truefuse.frontends.aten import ImportedGraph, ImportOptions, Weight, import_graph
from truefuse.pipeline.lower import lower
from truefuse.pytorch.call.engine_call import EngineCall
from truefuse.torch_internals.patches.sizes import exact_sizes
from truefuse.weights import pack_weights

DEVICES = ("cpu", "cuda", "triton", "numpy")
"""Besides real devices: the GPU kernels in Triton's interpreter, and the imported graph in the IR's."""

_FAR = 300
_DECIDES_ON_SIZES = re.compile(r"(?=.*\.shape\[).*(\b(if|min|max|abs)\b|[<>=!]=? )|squeeze\(\)")


class Untraceable(Exception):
    """PyTorch itself cannot run or trace the program, so it says nothing about truefuse."""


class Model(torch.nn.Module):
    """The program as a user's module. Its weights are parameters, buffers and plain attributes."""

    def __init__(self, program: Program, arguments: Mapping[str, Any]) -> None:
        super().__init__()
        self.program = program
        for line in program.of_kind("weight"):
            weight = arguments[line.name]
            if _is_literal(line):
                setattr(self, line.name, weight)
            elif weight.is_floating_point():
                setattr(self, line.name, torch.nn.Parameter(weight))
            else:
                self.register_buffer(line.name, weight)
        self.eval()

    def forward(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        program = self.program
        arguments = {line.name: getattr(self, line.name) for line in program.of_kind("weight")}
        values = program.run(arguments | {line.name: x for line, x in zip(program.of_kind("given"), inputs)})
        return [values[name] for name in program.outputs]


class Compiled:
    """`truefuse.compile` of the module. Inputs with dynamic sizes are described by ranges, and the others given."""

    def __init__(self, program: Program, device: str, variant: int, verify: bool) -> None:
        arguments, self.ranges = program.arguments(Call(0), device), _ranges(program, variant, _FAR)
        inputs = [
            _described(line, arguments[line.name], self.ranges, variant % 5 == 0) for line in program.of_kind("given")
        ]
        examples = [x.torch_tensor if isinstance(x, truefuse.Input) else x for x in inputs]
        self._strides = list(map(strides, examples))
        settings = {"require_full_compilation": True, "optimization_level": 0 if device == "cuda" else 3}
        try:
            # PyTorch's cache of fake results costs a tenth of the time, and these programs seldom repeat a call.
            with _varied_target(device, variant), torch._dynamo.config.patch(fake_tensor_cache_enabled=verify):
                self.call = truefuse.compile(
                    Model(program, arguments), inputs, device=device, verify=verify, disable_tf32=True, **settings
                )
        except truefuse.ExportError as error:
            if error.__cause__:
                raise Untraceable(f"{type(error).__name__}: {error}") from error
            raise
        self._given = [line.name for line in program.of_kind("given")]

    def holds_at(self, arguments: Mapping[str, Any]) -> bool:
        return True

    def keeps_layouts(self, values: Mapping[str, Any]) -> bool:
        """Results lie as eager's do if the inputs lie as the examples did."""
        return self._strides == [strides(values[name]) for name in self._given]


class Traced:
    """The program as ATen nodes: those that export gives, or the lower ones that `torch.compile` does."""

    def __init__(self, program: Program, device: str, variant: int) -> None:
        self.program = program
        try:
            weights, ranges = self._trace(program, "cuda" if device == "cuda" else "cpu", variant)
        except Exception as error:
            raise Untraceable(f"{type(error).__name__}: {error}") from error
        self.call = _engine_call(import_graph(self.module, weights, ImportOptions(ranges)), device, variant)

    def _trace(self, program: Program, device: str, variant: int) -> tuple[dict[str, Weight], dict[str, Any]]:
        arguments, self.env = program.arguments(Call(0), device), ShapeEnv(duck_shape=False)
        sizes = {line.name: self._symbol(line.name, arguments[line.name]) for line in program.of_kind("sizes")}
        self.symbols = {name: size.node.expr for name, size in sizes.items()}
        spans = _ranges(program, variant, math.inf)
        ranges = {self.symbols[name].name: (lo, hi, typical) for name, (lo, typical, hi) in spans.items()}
        lines = program.of_kind("given", "weight")

        def empty(shape: Sequence[Any], dtype: str, order: Sequence[int] = (), **contents: Any) -> torch.Tensor:
            order = order or [*range(len(shape))]
            return torch.empty_permuted(shape, order, dtype=getattr(torch, dtype), device=device)

        def function(*tensors: torch.Tensor) -> list[torch.Tensor]:
            self.traced = program.run({line.name: tensor for line, tensor in zip(lines, tensors)})
            return [self.traced[name] for name in program.outputs]

        with FakeTensorMode(shape_env=self.env):
            fakes = [eval(line.expression, {**arguments, "given": empty, "weight": empty, **sizes}) for line in lines]
        # PyTorch's decomposition of resizing picks other pixels than its kernels, so truefuse never takes it.
        as_exported = variant % 3 == 1 or "interpolate" in str(program)
        with exact_sizes():
            self.module: fx.GraphModule = make_fx(function, tracing_mode="symbolic", pre_dispatch=as_exported)(*fakes)
        self.layouts = [_layout(fake) for fake, line in zip(fakes, lines) if line.kind == "given"]
        self.guards = [guard.expr for guard in self.env.guards]
        held = zip(self.module.graph.find_nodes(op="placeholder"), lines)
        return {
            node.name: Weight(line.name, arguments[line.name], literal=_is_literal(line))
            for node, line in held
            if line.kind == "weight"
        }, ranges

    def holds_at(self, arguments: Mapping[str, Any]) -> bool:
        """Whether what tracing assumed is true of these inputs. `torch.compile` would trace again if not."""
        code = "\n".join(line.expression for line in self.program.of_kind("step"))
        if _DECIDES_ON_SIZES.search(code) and any(arguments[name] < 2 for name in self.symbols):
            return False
        given = (arguments[line.name] for line in self.program.of_kind("given"))
        if IN_PLACE.search(code) and self.layouts != [_layout(x) for x in given]:
            return False
        values = {symbol: arguments[name] for name, symbol in self.symbols.items()}
        # PyTorch's symbolic functions assert what it takes for granted, such as that a size is not zero.
        with contextlib.suppress(AssertionError, ZeroDivisionError):
            return all(guard.subs(values) == True for guard in self.guards)  # noqa: E712
        return False

    def keeps_layouts(self, values: Mapping[str, Any]) -> bool:
        """PyTorch's account of strides and views while tracing is not always what its kernels do."""
        names = [name for name, value in self.traced.items() if torch.is_tensor(value)]
        real, fake = ([scope[name] for name in names] for scope in (values, self.traced))
        return list(map(strides, real)) == list(map(strides, fake)) and owners(real) == owners(fake)

    def _symbol(self, name: str, value: int) -> torch.SymInt:
        symbol = self.env.create_symbol(value, ConstantSource(name), DimDynamic.DYNAMIC)
        return self.env.create_symintnode(symbol, hint=value)


def _layout(x: torch.Tensor) -> list[int] | None:
    """The order of the axes that are longer than 1, if the tensor is dense."""
    steps, sizes = strides(x), [size for size in map(hint, x.shape) if size > 1]
    order = sorted(range(len(steps)), key=steps.__getitem__)
    is_dense = all(steps[axis] == math.prod(sizes[inner] for inner in order[:i]) for i, axis in enumerate(order))
    return order if is_dense else None


def _is_literal(weight: Line) -> bool:
    return zlib.crc32(weight.name.encode()) % 4 == 0


def _ranges(program: Program, variant: int, far: float) -> dict[str, tuple[int, int, Any]]:
    """The least, the typical and the greatest value of each size. Some ranges are wider than the calls need."""
    values = {line.name: line.values for line in program.of_kind("sizes")}
    wider = [1] if variant % 4 == 0 else []
    if variant % 7 >= 4:
        wider.append(far)
    return {name: (min(*own, *wider), own[0], max(*own, *wider)) for name, own in values.items()}


def _described(line: Line, example: torch.Tensor, ranges: Mapping[str, Any], named: bool) -> Any:
    """With `named`, equal sizes are declared as such. Otherwise export has to find them."""
    dynamic = {axis: size for axis, size in enumerate(line.dims) if size in ranges}
    if not dynamic:
        return example
    ends = [[ranges[size][end] if size in ranges else size for size in line.dims] for end in range(3)]
    is_channels_last = example.ndim == 4 and not example.is_contiguous() and example.dim_order() == (0, 2, 3, 1)
    return truefuse.Input(
        **dict(zip(("min_shape", "opt_shape", "max_shape"), ends)),
        format=torch.channels_last if is_channels_last else torch.contiguous_format,
        torch_tensor=example.contiguous(
            memory_format=torch.channels_last if is_channels_last else torch.contiguous_format
        ),
        shared_dims=dynamic if named else None,
    )


def _picker(variant: int) -> Callable[[Sequence[Any]], Any]:
    return lambda found: found[0] if variant % 2 == 0 else random.Random(variant).choice(found)


@contextlib.contextmanager
def _varied_target(device: str, variant: int) -> Iterator[None]:
    """Makes builds take one of a CPU's instruction sets, or any one of a GPU kernel's candidates.

    A CPU would run most programs as scalar code, since they are small. Three in four get the code of large ones.
    """
    if device == "cuda":
        from truefuse.backends.cuda import backend

        every, pick = backend.candidates, _picker(variant)
        patches = [mock.patch.object(backend, "candidates", lambda *args: [pick(found := every(*args)), *found])]
    else:
        usable = [each for each in isa.ISAS.values() if isa.host_features().issuperset(each.features)]
        chosen = [isa.native(), *usable[1:]][(0, 1, 0, 1, 2)[variant % 5] % len(usable)]
        patches = [mock.patch.object(cpu_target, "native", lambda: chosen)]
        if variant // 5 % 4:
            patches.append(mock.patch.object(cpu_backend, "SMALL_WORK", 0))
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        yield


def _engine_call(imported: ImportedGraph, device: str, variant: int) -> Callable[..., list[Any]]:
    if device == "numpy":
        return InterpreterCall(imported)
    options = Options(tf32=False, effort=0)
    if device == "triton":
        from tests.cuda.interpreted import InterpretedBackend, executor

        arch = ("sm_90", "sm_90", "sm_89")[variant % 5 % 3]
        lowered = lower(imported.graph, InterpretedBackend(arch, _picker(variant)), options)
        weights = pack_weights(lowered.folding, imported.parameters)
        # Its memory is the host's.
        engine = Engine(dataclasses.replace(lowered.plan, target=Target("cpu", "interpreter")), weights)
        engine.executor = executor(engine.plan, lowered, weights)
        engine.executor_with_threads = lambda _: engine.executor
        return EngineCall(imported.boundary, engine)
    with _varied_target(device, variant):
        lowered = lower(imported.graph, backend_for(device), options)
    return EngineCall(imported.boundary, Engine(lowered.plan, pack_weights(lowered.folding, imported.parameters)))
