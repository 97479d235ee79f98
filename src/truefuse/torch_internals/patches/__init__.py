"""The surroundings in which truefuse runs PyTorch's tracers. All of it lasts for one trace."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from truefuse.torch_internals.patches.buffers import assignments_as_writes
from truefuse.torch_internals.patches.scoped import TRACING_LOCK
from truefuse.torch_internals.patches.shapes import mended_shapes
from truefuse.torch_internals.patches.size_cache import remembered_sizes
from truefuse.torch_internals.patches.sizes import exact_sizes
from truefuse.torch_internals.patches.stack_traces import user_frames_kept
from truefuse.torch_internals.patches.threads import hidden_from_other_threads
from truefuse.torch_internals.patches.transformer_encoder import as_at_inference


@contextlib.contextmanager
def for_a_graph() -> Iterator[None]:
    """For running a graph that was traced before."""
    with TRACING_LOCK, hidden_from_other_threads(None), exact_sizes(), mended_shapes():
        yield


@contextlib.contextmanager
def for_a_model(model: torch.nn.Module) -> Iterator[None]:
    """For running a model's own code."""
    with (
        TRACING_LOCK,
        hidden_from_other_threads(model),
        exact_sizes(),
        remembered_sizes(),
        mended_shapes(),
        as_at_inference(),
        assignments_as_writes(model),
        user_frames_kept(),
    ):
        yield
