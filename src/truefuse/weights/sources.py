"""Where a parameter's values are. Nothing is read until it is needed."""

from __future__ import annotations

import abc
import math
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np

from truefuse.ir.serialize import bytes_of
from truefuse.weights.packer import Packer

CHUNK = 8 << 20
"""The most bytes that pass through the host at a time, when a weight is moved or saved."""

Grid = tuple[np.ndarray, ...]
"""Part of a tensor: for each axis, ascending positions."""


class LazySource(abc.ABC):
    """A tensor that may be on any device, or in a file. `np.asarray` reads it afresh each time."""

    packer: type[Packer] = Packer
    """What packs it fastest."""

    def __init__(self, dtype: np.dtype[Any], shape: tuple[int, ...]) -> None:
        self.dtype, self.shape = dtype, shape

    @abc.abstractmethod
    def read(self) -> np.ndarray:
        """The values on the host. They may be read-only, or the source's own memory."""

    def part(self, grid: Grid) -> np.ndarray:
        """These values on the host."""
        return indexed(self.read(), grid)

    def chunks(self) -> Iterator[memoryview]:
        """The bytes in row-major order."""
        yield bytes_of(self.read())

    @property
    def identity(self) -> Hashable:
        """Equal for two sources that are the same memory, and so change together."""
        return id(self)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.read(), dtype, copy=copy)


WeightSource = np.ndarray | LazySource
Parameters = Mapping[str, WeightSource]


def chunks_of(source: WeightSource) -> Iterator[memoryview]:
    return source.chunks() if isinstance(source, LazySource) else iter([bytes_of(source)])


def part_of(source: Any, grid: Grid) -> np.ndarray:
    return source.part(grid) if isinstance(source, LazySource) else indexed(np.asarray(source), grid)


def indexed(array: Any, grid: Grid) -> Any:
    """Of an array or a framework's tensor. The axis that loses most goes first."""
    cut = [axis for axis, at in enumerate(grid) if len(at) < array.shape[axis]]
    for axis in sorted(cut, key=lambda axis: len(grid[axis]) / array.shape[axis]):
        array = array[(*[slice(None)] * axis, grid[axis])]
    return array


def identity_of(source: object) -> Hashable:
    """It keeps nothing alive, and holds for as long as the source lives."""
    return source.identity if isinstance(source, LazySource) else id(source)
