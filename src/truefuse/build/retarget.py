"""Builds an engine again for another machine, from the portable graph that it carries."""

from __future__ import annotations

from truefuse.backends.base import Backend, Options
from truefuse.build.lower import lower, pack_weights
from truefuse.engine import Engine, Portable
from truefuse.errors import EngineFileError


def retarget(engine: Engine, backend: Backend, options: Options) -> Engine:
    """None of the old engine's code runs. The source model is not at hand, so the new one is marked unverified."""
    if engine.portable is None:
        raise EngineFileError("this engine carries no portable graph; build it again from the source model")
    graph, parameters = engine.portable.graph, engine.portable.parameters(engine.weights)
    lowered = lower(graph, backend, options)
    return Engine(
        lowered.plan,
        pack_weights(lowered.folding, parameters),
        options.device_index,
        metadata={**engine.metadata, "verified": False},
        portable=Portable(graph, parameters, lowered.folding),
    )
