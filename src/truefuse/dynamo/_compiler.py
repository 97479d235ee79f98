"""From an exported program to a compiled module: split it, build each engine, and retreat from any wrong node."""

from __future__ import annotations

import copy
import dataclasses
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.passes import move_to_device_pass

from truefuse.build.report import Report
from truefuse.dynamo import debug, dryrun, refusals
from truefuse.dynamo._settings import CompilationSettings
from truefuse.dynamo._tracer import Arguments, weights_of
from truefuse.dynamo.building import Builder, WrongEngine
from truefuse.dynamo.lowering.decompose import decompose, has_extensions, is_functional
from truefuse.dynamo.module import CompiledModule, assemble
from truefuse.dynamo.partitioning import Block, operations, partition
from truefuse.dynamo.program import Program, restore_names
from truefuse.errors import UnsupportedOperatorException
from truefuse.frontends.aten import ConversionError
from truefuse.logging import LOGGER

__all__ = ["compile"]

_RETREATS = 6
"""How often single nodes are left to PyTorch before a wrong engine is given up as a whole."""


def compile(
    exported_program: ExportedProgram,
    inputs: Any = None,
    *,
    arg_inputs: Any = None,
    kwarg_inputs: Mapping[str, Any] | None = None,
    **settings: Any,
) -> CompiledModule:
    """Compiles an exported program for inputs like these, which are tensors, `Input`s or Python scalars."""
    arguments = Arguments.given(inputs, arg_inputs, kwarg_inputs)
    return compile_exported(exported_program, arguments, CompilationSettings.parse(settings))


def compile_exported(
    exported: ExportedProgram,
    arguments: Arguments,
    settings: CompilationSettings,
    rewrite: Callable[[Program], Program] = lambda program: program,
    started: float | None = None,
) -> CompiledModule:
    """`rewrite` is the last change to the graph before it is split and built. Reports count from `started`."""
    started = started or time.perf_counter()
    if not isinstance(exported, ExportedProgram):
        raise AssertionError(
            f"dynamo.compile takes an ExportedProgram, not a {type(exported).__name__}; truefuse.compile takes modules"
        )
    device = arguments.device(settings.device, weights_of(exported))
    verbose = (debugger := debug.ACTIVE.get()) is not None and debugger.verbose
    settings = dataclasses.replace(settings, debug=settings.debug or verbose)
    with torch.no_grad():
        module = _Compilation(moved(exported, device), arguments, settings, device, rewrite, started).run()
    if settings.offload_module_to_cpu:
        offload(weights_of(exported), module)
    return module


def offload(weights: Any, compiled: CompiledModule) -> None:
    """Moves to the host those of the source model's weights that `compiled` does not share."""
    shared = {tensor.data_ptr() for tensor in weights_of(compiled)}
    for weight in weights:
        if isinstance(weight, torch.Tensor) and weight.data_ptr() not in shared:
            weight.data = weight.data.cpu()


@dataclass
class _Compilation:
    exported: ExportedProgram
    arguments: Arguments
    settings: CompilationSettings
    device: torch.device
    rewrite: Callable[[Program], Program]
    started: float
    wrong: dict[str, str] = field(default_factory=dict)
    """The nodes that verification blamed, by name."""

    def run(self) -> CompiledModule:
        program = Program.of(self.exported)
        extended = has_extensions(program, self.settings)
        refusals.warn_of_absent_modules(program, self.settings)
        if not (extended or self.settings.dryrun or refusals.excluded(program, self.settings)):
            # Most models compile whole, and then the exported nodes are converted as they are.
            try:
                return self._split_and_build(self._fitted(program), {})
            except ConversionError as error:
                LOGGER.debug("the graph needs partitioning: %s", error)
            except WrongEngine as failure:
                self._retreat(failure, program, give_up=False)
        if extended or not is_functional(program):
            kept = [node.target for node in program.gm.graph.nodes if node.name in self.wrong]
            program, blamed = decompose(self.exported, self.settings, extended, kept), self.wrong
            self.wrong = {n.name: blamed[old] for n in program.gm.graph.nodes for old in _origins(n) if old in blamed}
        program = self._fitted(program)
        refused = refusals.unsupported(program, self.settings) | refusals.excluded(program, self.settings)
        retreats = 0
        while True:
            try:
                return self._split_and_build(program, refused | self.wrong)
            except WrongEngine as failure:
                self._retreat(failure, program, give_up=(retreats := retreats + 1) > _RETREATS)

    def _fitted(self, program: Program) -> Program:
        return self.rewrite(program).fitted(program.signature.leaves(self.arguments.args, self.arguments.kwargs))

    def _split_and_build(self, program: Program, refused: Mapping[str, str]) -> CompiledModule:
        if not refused:
            return self._build(program, [Block.whole(program)], {}, {})
        if self.settings.require_full_compilation and not self.settings.dryrun:
            notes = [refusals.note(node, refused[node.name]) for node in program.gm.graph.nodes if node.name in refused]
            raise UnsupportedOperatorException(
                f"require_full_compilation is set, and {len(notes)} nodes cannot be compiled:\n"
                + "".join(f"  {note}\n" for note in notes)
                + "fix: register a converter for them, or allow them to run in PyTorch"
            )
        blocks, reasons = partition(program, refused, self.settings.min_block_size)
        if not any(block.is_engine for block in blocks):
            warnings.warn("no engine was built, so the whole model runs in PyTorch; see truefuse.report", stacklevel=2)
        return self._build(program, blocks, refused, reasons)

    def _build(
        self, program: Program, blocks: Sequence[Block], refused: Mapping[str, str], reasons: Mapping[str, str]
    ) -> CompiledModule:
        text = dryrun.summary(program, blocks, refused, reasons, self.settings)
        counted = {node.name for node in operations(program.gm.graph.nodes)} | refused.keys()
        left = [node for node in program.gm.graph.nodes if node.name in reasons and node.name in counted]
        split = Report(fallbacks=[refusals.note(node, reasons[node.name]) for node in left], partitioning=text)
        if self.settings.dryrun:
            dryrun.publish(text, self.settings.dryrun)
            return assemble(program, [(block, block.gm, block.inputs) for block in blocks], split)
        leaves = program.signature.leaves(self.arguments.args, self.arguments.kwargs)
        builder = Builder(program, leaves, self.settings, self.device, self.started)
        module = assemble(program, builder.build(blocks), split)
        (print if self.settings.debug else LOGGER.debug)(text)
        return module

    def _retreat(self, failure: WrongEngine, program: Program, give_up: bool) -> None:
        """Marks the node that verification blames, or failing that all of the engine's, to be left to PyTorch."""
        error = failure.error
        if self.settings.require_full_compilation:
            raise error from None
        inside = {node.name: node for node in failure.block.operations}
        named = [] if give_up else [name for name in (error.node, *error.suspects) if name in inside][:1]
        blamed = named or list(inside)
        if not blamed:
            raise error from None
        if named and error.stage == "converter":
            # The converter is as wrong wherever else it is used in this way, and each rebuild takes time.
            blamed = [node.name for node in program.gm.graph.nodes if _usage(node) == _usage(inside[named[0]])]
        left = ", ".join(blamed) if named else f"the engine's {len(blamed)} nodes"
        warnings.warn(f"{error}\nleaving {left} to PyTorch, then building and checking again", stacklevel=2)
        self.wrong.update(dict.fromkeys(blamed, f"verification failed: {str(error).splitlines()[0]}"))


def _usage(node: fx.Node) -> tuple[Any, ...]:
    """The operator and its constant arguments."""
    return node.target, repr(fx.map_arg((node.args, node.kwargs), lambda _: None))


def _origins(node: fx.Node) -> list[str]:
    """The names that a node of a decomposed program had in the export."""
    # `unlift` and the decomposition each add one step to a node's history.
    return [old.name for step in node.meta.get("from_node") or () for old in step.from_node]


def moved(exported: ExportedProgram, device: torch.device) -> ExportedProgram:
    values = [node.meta.get("val") for node in exported.graph.find_nodes(op="placeholder")]
    devices = {value.device for value in values if isinstance(value, torch.Tensor)}
    if not devices or device in devices:
        return exported
    duplicate = copy.deepcopy(exported)
    restore_names(duplicate.graph, exported.graph)
    return move_to_device_pass(duplicate, device)
