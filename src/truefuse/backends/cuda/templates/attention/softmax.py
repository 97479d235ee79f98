"""What the attention templates share: which tile and which keys a block takes, and the online softmax."""

from __future__ import annotations

import math

from truefuse.backends.cuda.codegen import split_k
from truefuse.backends.cuda.codegen.emitter import Emitter, Term, power_of_two
from truefuse.ir import Size, Var, sym
from truefuse.ir.primitives import HIDING_BIAS
from truefuse.schedule.body import Apply, Const, Fold, Rewriter, Scalar
from truefuse.schedule.kernel import Attention, extent, flattened

SHORTEST_TRIMMED = 512
"""With fewer keys than this, finding those that a mask hides costs more than skipping them saves."""
_LOG2_E = math.log2(math.e)
_NO_SCORE = 'float("-inf")'
_LOWEST_SCORE = "-3.4e38"


def with_one_batch_loop(kernel: Attention) -> tuple[Attention, dict[Var, Size]]:
    """The kernel with its samples and heads as one loop, and the old variables in terms of that."""
    mapping, (head,) = flattened(head=kernel.batch)
    return kernel.rewritten(Rewriter(mapping), batch=(head,)), mapping


class OnlineSoftmax:
    """The statements that do not depend on how the keys and values are fetched and multiplied."""

    def __init__(self, kernel: Attention, e: Emitter, queries: int, keys: int, split_kv: int = 1) -> None:
        self.kernel, self.e = kernel, e
        self.queries, self.keys, self.split_kv = queries, keys, split_kv
        self.depth, self.width = padded(kernel.depth), padded(kernel.width)
        # A positive scale keeps the order of the scores, so it can wait until the largest has been taken off.
        self.scales_late = kernel.bias is None and kernel.scale > 0
        self.base = _LOG2_E * (kernel.scale if self.scales_late else 1)
        # Without a bias, starting from the lowest number keeps a block whose scores are all -inf from giving NaNs.
        self.first_top = _NO_SCORE if kernel.bias is not None else _LOWEST_SCORE
        self.tiles = sym.ceildiv(kernel.query.extent, queries)
        self.blocks = self.tiles * extent(kernel.batch) * split_kv

    def locate(self, tile: Term | None = None) -> tuple[Term, Term, Term]:
        """A tile, by default this block's, with its head and its first query."""
        kernel, e, (head,) = self.kernel, self.e, self.kernel.batch
        tile = tile or split_k.tile_of_block(e, self.split_kv)
        if kernel.causal or kernel.end is not None:
            # The last rows have the most keys, so they start first.
            heads = e.size(head.extent)
            own, first = f"{tile} % {heads}", f"({e.size(self.tiles - 1)} - {tile} // {heads})"
        else:
            own, first = f"{tile} // {e.size(self.tiles)}", f"{tile} % {e.size(self.tiles)}"
        e.bind(head, number := e.let(own, name="head"))
        return tile, number, e.let(f"{first} * {self.queries}", name="first")

    def visible(self, start: Term) -> tuple[str, str]:
        """The keys that some row of the tile may see, from the start of a block."""
        kernel, e, keys, count = self.kernel, self.e, self.keys, self.e.size(self.kernel.key.extent)
        if kernel.first is None or kernel.end is None:
            end = self._last_visible()
            return "0", f"tl.minimum({start} + {self.queries}, {end})" if kernel.causal else end

        def bound(combine: str, hook: Scalar) -> str:
            """It is clamped, so that no kernel goes out of bounds whatever the memory holds."""
            over_tile = e.reduction(combine, e.along(kernel.query, Fold(combine, (kernel.query,), hook)))
            return e.as_index(f"tl.minimum(tl.maximum({over_tile}, 0), {count})")

        first, end = bound("min", kernel.first), bound("max", kernel.end)
        return e.let(f"{first} // {keys} * {keys}", name="begin").text, e.let(end, name="end").text

    def _last_visible(self) -> str:
        """Where the keys end, less the tail that a mask hides from every row: padding, or a cache's unfilled part."""
        kernel, e, count = self.kernel, self.e, self.kernel.key.extent
        if kernel.bias is None or not trims_keys(kernel):
            return e.size(count).text
        end, pace = e.let(e.as_index("0"), name="end"), min(power_of_two(sym.hint(count)), 2048)
        with e.loop(0, e.size(count), pace) as at:
            key = e.bind_tile(kernel.key, at.text, pace, 1, 2)
            seen = f"({e.value(kernel.bias)} != {_NO_SCORE}) & ({key} < {e.size(count)})"
            last = e.reduction("max", f"tl.where({seen}, {key} + 1, 0)")
            e.line(f"{end} = tl.maximum({end}, {last})")
        return end.text

    def weigh(self, product: str, query: Term, key: Term, masked: bool) -> tuple[Term, Term]:
        """Updates `top` and `total`. Gives the block's weights, and the factor by which the earlier ones fade."""
        kernel, e = self.kernel, self.e
        scores = e.let(product if self.scales_late else f"{product} * {kernel.scale!r}", name="scores")
        if kernel.bias is not None:
            e.line(f"{scores} = {self._biased(scores, kernel.bias)}")
        if masked:
            seen = f"({key} < {e.size(kernel.key.extent)})"
            if kernel.causal:
                seen += f" & ({key} <= {query})"
            e.line(f"{scores} = tl.where({seen}, {scores}, {_NO_SCORE})")
        peak = e.let(f"tl.maximum(top, {e.reduction('max', scores, 1)})", name="peak")
        shift = self.shift(peak)
        weights = e.let(f"quick_exp2({self._exponents(scores, shift)})", name="weights")
        fade = e.let(f"quick_exp2((top - {shift}) * {self.base!r})", name="fade")
        e.line(f"total = total * {fade} + {e.reduction('sum', weights, 1)}", f"top = {peak}")
        return weights, fade

    def _exponents(self, scores: Term, shift: Term) -> str:
        """In 16 bits they take one instruction each: rounding the scaled shift errs no more than rounding a score did.

        Where that error would reach 1, as under a mask of the most negative float, the scores are not scaled at all.
        """
        if not self.kernel.dtype.is_half:
            return f"({scores} - {shift}[:, None]) * {self.base!r}"
        rate = self.e.let(f"tl.where(tl.abs({shift}) < {2**24 / self.base!r}, {self.base!r}, 1.0)", name="rate")
        return f"fused({scores}, {rate}[:, None], ({shift} * -{rate})[:, None])"

    def _biased(self, scores: Term, bias: Scalar) -> str:
        """A hidden key's score is replaced, because it may be a NaN. A boolean mask needs only that."""
        e = self.e
        if self.kernel.only_adds:
            return f"{scores} + {e.value(bias)}"
        if isinstance(bias, Apply) and bias.fn == "where":
            condition, *choices = bias.args
            biases = [x.value for x in choices if isinstance(x, Const)]
            if len(biases) == 2 and max(biases) == 0 and min(biases) <= HIDING_BIAS:
                then, otherwise = (scores if value == 0 else e.value(x) for x, value in zip(choices, biases))
                return f"tl.where({e.value(condition)}, {then}, {otherwise})"
        added = e.value(bias)
        return f"tl.where({added} <= {HIDING_BIAS!r}, {added}, {scores} + {added})"

    def shift(self, peak: Term) -> Term:
        """What is taken off the scores: the largest, unless the row has seen no key yet."""
        if self.kernel.bias is None:
            return peak
        return self.e.let(f"tl.where({peak} == {_NO_SCORE}, 0.0, {peak})", name="shift")

    def normalised(self) -> str:
        """The result, from `acc` and `total`."""
        total = "tl.where(total == 0, 1.0, total)" if self.kernel.masked_rows == "zero" else "total"
        result = f"acc * {self.by_row(f'(1.0 / {total})')}"
        return f"tl.where({self.by_row('(total == total)')}, {result}, 0.0)" if self.kernel.zeroes_nans else result

    def by_row(self, vector: str) -> str:
        """A value for each query, to broadcast against `acc`."""
        return f"{vector}[:, None]"


def trims_keys(kernel: Attention) -> bool:
    """Whether a block first reads bounds, or a mask that is the same for all queries, to find the keys to skip."""
    is_shared = kernel.bias is not None and kernel.query not in kernel.bias.vars
    return kernel.end is not None or (is_shared and sym.hint(kernel.key.extent) >= SHORTEST_TRIMMED)


def padded(var: Var) -> int:
    return max(power_of_two(var.hi + 1), 16)
