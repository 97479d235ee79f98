"""The process's packed weights, by device, parameter and recipe. A copy lives as long as some engine refers to it.

A frozen copy never changes. Another engine gets it only if packing that engine's parameters gives the same bits, so
nothing depends on noticing that a model was written to. A following copy belongs to the very tensors that it was packed
from, and is rewritten in place for all the engines that follow them.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from truefuse.ir import Graph, Value
from truefuse.ir.float_mode import default_float_mode
from truefuse.weights.memory import HOST, Block, Home
from truefuse.weights.packer import Packer
from truefuse.weights.recipes import PackingRecipe, recipes_of
from truefuse.weights.sources import LazySource, Parameters, identity_of
from truefuse.weights.table import PackedWeight, Weights

Blocks = dict[bytes, Block]
"""By the key of a recipe."""

_FROM_FILE = "from a file"


class WeightStore:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.rewrites = 0
        """Grows whenever a following copy is written."""
        self._shelves: dict[Hashable, weakref.WeakSet[Block]] = {}
        self._origins: weakref.WeakKeyDictionary[Block, tuple[str, ...]] = weakref.WeakKeyDictionary()

    def has_any_of(self, parameters: Parameters) -> bool:
        """Whether some copy was packed from a parameter that has one of these names."""
        with self.lock:
            return any(name in parameters for names in self._origins.values() for name in names)

    def find(self, packer: Packer, recipes: Sequence[PackingRecipe], follow: bool) -> Blocks:
        """The copies that are here already. A frozen one is compared with what its recipe gives now."""
        with self.lock:
            shelves = {x: self._on(*_shelf(packer, x, follow)) for x in recipes}
        known = {recipe: blocks for recipe, blocks in shelves.items() if blocks}
        if follow:
            return {recipe.key: blocks[0] for recipe, blocks in known.items()}
        arrays = packer.results([recipe.node for recipe in known])
        return {x.key: same for x, blocks in known.items() if (same := _first_match(packer, blocks, next(arrays)))}

    def frozen(self, packer: Packer, recipes: Sequence[PackingRecipe]) -> Blocks:
        found = self.find(packer, recipes, follow=False)
        new = [recipe for recipe in recipes if recipe.key not in found]
        blocks = packer.home.allocate([recipe.nbytes for recipe in new])
        _write(packer, new, blocks)
        return found | self._add(packer, new, blocks, follow=False)

    def following(self, packer: Packer, recipes: Sequence[PackingRecipe]) -> Blocks:
        """The one copy of each weight that follows these very tensors, packed from them as they are now."""
        with self.lock:
            found = self.find(packer, recipes, follow=True)
            new = [recipe for recipe in recipes if recipe.key not in found]
            found |= self._add(packer, new, packer.home.allocate([recipe.nbytes for recipe in new]), follow=True)
            self.rewrite(packer, recipes, [found[recipe.key] for recipe in recipes])
        return found

    def loaded(self, home: Home, recipes: Sequence[PackingRecipe], weights: Weights) -> Weights:
        """Weights from a file: other engines' copies if those hold them all, and otherwise these, on `home`.

        Builds do not share them. One small weight could then keep the whole file in memory.
        """
        packer, found = Packer({}, home), []
        with self.lock:
            shelves = [[*self._on(home.name, x.key, None), *self._on(home.name, x.key, _FROM_FILE)] for x in recipes]
        for blocks, entry in zip(shelves, weights.entries):
            fitting = [block for block in blocks if block.size == entry.nbytes]
            if not (same := _first_match(packer, fitting, entry.read())):
                break
            found.append(PackedWeight(same, entry.dtype, entry.shape))
        else:
            return Weights(found)
        placed = weights.on(home)
        self._shelve({entry.block: (home.name, x.key, _FROM_FILE) for x, entry in zip(recipes, placed.entries)})
        return placed

    def _on(self, *shelf: Hashable) -> list[Block]:
        return list(self._shelves.get(shelf, ()))

    def _shelve(self, shelves: Mapping[Block, Hashable]) -> None:
        with self.lock:
            self._shelves = {key: shelf for key, shelf in self._shelves.items() if shelf}
            for block, key in shelves.items():
                self._shelves.setdefault(key, weakref.WeakSet()).add(block)

    def _add(self, packer: Packer, recipes: Sequence[PackingRecipe], blocks: Sequence[Block], follow: bool) -> Blocks:
        with self.lock:
            self._shelve({block: _shelf(packer, recipe, follow) for recipe, block in zip(recipes, blocks)})
            self._origins.update({block: recipe.parameters for recipe, block in zip(recipes, blocks)})
        return {recipe.key: block for recipe, block in zip(recipes, blocks)}

    def rewrite(self, packer: Packer, recipes: Sequence[PackingRecipe], blocks: Sequence[Block]) -> None:
        """The caller holds the lock. The blocks lose their stamps first, in case this is interrupted."""
        self.rewrites += 1
        for block in blocks:
            block.stamps = None
        _write(packer, recipes, blocks)


STORE = WeightStore()
# The thread that held it is not in the child.
os.register_at_fork(after_in_child=lambda: setattr(STORE, "lock", threading.RLock()))


class LoadedWeights(Weights):
    """Read from a file. Once they are needed on a device, they give way to equal ones that are there already."""

    def __init__(self, entries: Sequence[PackedWeight], folding: Graph) -> None:
        super().__init__(entries)
        self._folding = folding

    def on(self, home: Home) -> Weights:
        recipes, own = recipes_of(self._folding)[0], Weights(self.entries)
        return STORE.loaded(home, recipes, own) if len(recipes) == len(own) else own.on(home)


class FollowingWeights(Weights):
    """Each is either a source's own memory, or one of the `copies`."""

    def __init__(
        self,
        entries: Sequence[PackedWeight],
        packer: Packer,
        sources: Parameters,
        copies: Mapping[PackingRecipe, Block],
        checks: Sequence[PackingRecipe],
    ) -> None:
        super().__init__(entries)
        self.sources, self._packer, self._copies, self._checks = sources, packer, copies, checks
        self.copied = frozenset(name for recipe in (*copies, *checks) for name in recipe.parameters)
        self._stamps: dict[str, object] = {}
        self._rewrites_seen = -1

    def refresh(self, stamps: Mapping[str, object]) -> None:
        if self._rewrites_seen == STORE.rewrites and self._stamps == stamps:
            return
        with STORE.lock, default_float_mode():
            changed = {name for name in self.copied if name not in self._stamps or self._stamps[name] != stamps[name]}
            _check(self._packer, [check for check in self._checks if not changed.isdisjoint(check.parameters)])
            stale = {
                recipe: block
                for recipe, block in self._copies.items()
                if recipe.parameters and block.stamps != _stamps_of(recipe, stamps)
            }
            if stale:
                STORE.rewrite(self._packer, list(stale), list(stale.values()))
            self.stamp(stamps)
            self._stamps, self._rewrites_seen = dict(stamps), STORE.rewrites

    def stamp(self, stamps: Mapping[str, object]) -> None:
        with STORE.lock:
            for recipe, block in self._copies.items():
                if block.stamps is None:
                    block.stamps = _stamps_of(recipe, stamps)


@default_float_mode()
def pack_weights(folding: Graph, parameters: Parameters, home: Home = HOST, *, follow: bool = False) -> Weights:
    """The outputs of `folding`, on `home`. Unless they `follow` the parameters, no later change to those reaches them.

    Raises `InputError` if the parameters fail one of the graph's checks.
    """
    recipes, checks = recipes_of(folding)
    packer = packer_for(parameters, home)
    _check(packer, checks)
    distinct = list({recipe.key: recipe for recipe in recipes}.values())
    if not follow:
        return Weights(_entries(recipes, STORE.frozen(packer, distinct)))
    in_place = _borrowed(packer, [recipe for recipe in distinct if recipe.only_views])
    packed = [recipe for recipe in distinct if recipe.key not in in_place]
    blocks = STORE.following(packer, packed)
    copies = {recipe: blocks[recipe.key] for recipe in packed}
    return FollowingWeights(_entries(recipes, in_place | blocks), packer, parameters, copies, checks)


@default_float_mode()
def is_packed(weight: Value, parameters: Parameters, home: Home, follow: bool) -> bool:
    """Whether `pack_weights` would share this weight with another engine."""
    return bool(STORE.find(packer_for(parameters, home), recipes_of(Graph.of([weight]))[0], follow))


def packer_for(parameters: Parameters, home: Home) -> Packer:
    kinds = (source.packer for source in parameters.values() if isinstance(source, LazySource))
    return next(kinds, Packer)(parameters, home)


def _shelf(packer: Packer, recipe: PackingRecipe, follow: bool) -> tuple[Hashable, ...]:
    """Where the store keeps the copies that a recipe could give."""
    followed = tuple(identity_of(packer.parameters[name]) for name in recipe.parameters) if follow else None
    return packer.home.name, recipe.key, followed


def _entries(recipes: Sequence[PackingRecipe], blocks: Blocks) -> list[PackedWeight]:
    return [PackedWeight(blocks[recipe.key], recipe.dtype.numpy, recipe.shape) for recipe in recipes]


def _borrowed(packer: Packer, recipes: Sequence[PackingRecipe]) -> Blocks:
    arrays = packer.results([recipe.node for recipe in recipes])
    return {x.key: block for x in recipes if (block := packer.borrow(x.parameters[0], next(arrays)))}


def _first_match(packer: Packer, blocks: Sequence[Block], array: np.ndarray) -> Block | None:
    return next((block for block in blocks if packer.matches(block, array)), None)


def _write(packer: Packer, recipes: Sequence[PackingRecipe], blocks: Sequence[Block]) -> None:
    # The largest need the most room on the way, so they go while most of the blocks are still untouched.
    pairs = sorted(zip(recipes, blocks), key=lambda pair: -pair[1].size)
    # No name holds an array, so each is freed before the next is made.
    arrays = packer.results([recipe.node for recipe, _ in pairs])
    try:
        for _, block in pairs:
            packer.write(block, next(arrays))
    finally:
        packer.finish()


def _check(packer: Packer, checks: Sequence[PackingRecipe]) -> None:
    for _ in packer.results([check.node for check in checks]):
        pass


def _stamps_of(recipe: PackingRecipe, stamps: Mapping[str, object]) -> tuple[object, ...]:
    return tuple(stamps[name] for name in recipe.parameters)
