"""What an engine built from an ONNX model is verified against."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from truefuse.errors import Error
from truefuse.frontends.onnx import Imported, Model, ModelSource, import_model, load
from truefuse.frontends.onnx.importer import Call, source_of
from truefuse.frontends.onnx.types import holder, is_narrow, numpy_dtype
from truefuse.ir import Source
from truefuse.onnx import trials
from truefuse.onnx.runners import Runner, evaluator_runner, runtime_runner
from truefuse.onnx.surgery import Feed, Skeleton
from truefuse.verify.reference import Conversion, Reference, Tap, Trial

_RUNNERS: dict[str, Callable[[onnx.ModelProto], Runner]] = {
    "ONNX Runtime": runtime_runner,
    "onnx.reference": evaluator_runner,
}


class OnnxReference(Reference):
    """ONNX Runtime, with `onnx.reference` as its second opinion."""

    floor = 2.0**-20
    """Both round constants, and some whole functions, to float32 even in a float64 model."""

    def __init__(self, model: Model, imported: Imported, name: str = "ONNX Runtime") -> None:
        self.model, self.imported, self.name = model, imported, name

    @functools.cached_property
    def _skeleton(self) -> Skeleton:
        return Skeleton.of(self.model)

    @functools.cached_property
    def _plain(self) -> Runner:
        return _RUNNERS[self.name](self._skeleton.proto)

    @functools.cached_property
    def _other(self) -> Reference | None:
        return OnnxReference(self.model, self.imported, "onnx.reference") if self.name == "ONNX Runtime" else None

    def second_opinion(self) -> Reference | None:
        return self._other

    def run(self, inputs: Feed, *, precise: bool = False, tap: Tap | None = None) -> Sequence[np.ndarray]:
        skeleton, exposed, wider = self._skeleton, dict[str, str](), dict[Any, Any]()
        forced = {name: np.asarray(array) for name, array in tap.forced.items()} if tap else {}
        if tap:
            skeleton, exposed = skeleton.tapped(tap.watched, forced)
        given = {**forced, **skeleton.weights, **inputs}
        feed = {x.name: _as_declared(given[x.name], x.type.tensor_type.elem_type) for x in skeleton.proto.graph.input}
        if precise:
            skeleton, wider = skeleton.widened()
            feed = {name: array.astype(wider.get(array.dtype, array.dtype), copy=False) for name, array in feed.items()}
        runner = _RUNNERS[self.name](skeleton.proto) if tap or precise else self._plain
        results = dict(zip((info.name for info in skeleton.proto.graph.output), runner(feed), strict=True))
        for name, output in exposed.items():
            assert tap is not None
            tap.observe(name, _as_held(results[output]))
        return [_as_held(results[name]) for name in self.imported.graph.output_names]

    def conversions(self) -> Iterator[Conversion]:
        for call in self.imported.calls:
            if not trials.is_shape_arithmetic(call):
                key = f"onnx {onnx.__version__} {trials.key(call)}"
                yield Conversion(call.source, key, True, functools.partial(self._trials, call))

    def source_of(self, label: str) -> Source | None:
        return next((call.source for call in self.imported.calls if label in call.node.output), None)

    def _trials(self, call: Call) -> Iterator[Trial]:
        for model in trials.isolated(call, self.imported.parameters):
            try:
                imported = import_model(model, read_inputs=False)
            except Error:
                continue
            yield Trial(imported.graph, OnnxReference(model, imported), imported.parameters)

    def save_case(self, nodes: Collection[str], tensors: Feed, folder: Path) -> Path | None:
        chosen = [node for node in self._skeleton.proto.graph.node if source_of(node).name in nodes]
        # A model of one node is a trial, whose node has no name.
        chosen = chosen or list(self._skeleton.proto.graph.node)
        proto, feed = self._skeleton.cut(chosen, {name: np.asarray(array) for name, array in tensors.items()})
        folder.mkdir(parents=True, exist_ok=True)
        onnx.save(onnx.shape_inference.infer_shapes(proto), folder / "case.onnx")
        for position, (name, array) in enumerate(feed.items()):
            onnx.save_tensor(onnx.numpy_helper.from_array(array, name), folder / f"input_{position}.pb")
        return folder / "case.onnx"


def reference_outputs(source: ModelSource, feed: Feed) -> dict[str, Any]:
    """The outputs by name, from ONNX Runtime or, if that cannot run the model, from `onnx.reference`."""
    skeleton = Skeleton.of(load(source))
    try:
        results = runtime_runner(skeleton.proto)({**skeleton.weights, **feed})
    except Exception:
        results = evaluator_runner(skeleton.proto)({**skeleton.weights, **feed})
    return dict(zip((info.name for info in skeleton.proto.graph.output), results))


def _as_declared(array: np.ndarray, element_type: int) -> np.ndarray:
    if not is_narrow(element_type):
        return np.asarray(array, order="C")
    narrow = array.astype(numpy_dtype(element_type))
    if not np.array_equal(narrow.astype(array.dtype), array, equal_nan=array.dtype.kind == "f"):
        raise ValueError(f"these numbers are not all {narrow.dtype}")
    return narrow


def _as_held(tensor: Any) -> np.ndarray:
    array = np.asarray(tensor)
    return array.astype(holder(onnx.helper.np_dtype_to_tensor_dtype(array.dtype)).numpy, copy=False)
