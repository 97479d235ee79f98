"""Einstein summation, as a chain of matrix products."""

from __future__ import annotations

import collections
from collections.abc import Sequence

from truefuse.errors import GraphError
from truefuse.ir import Size, Value, sym
from truefuse.ops import reduction
from truefuse.ops.linalg import matmul
from truefuse.ops.shape import coerce, reshape, transpose, view

__all__ = ["contract", "einsum"]

Label = str | int
Term = tuple[Value, list[Label]]


def einsum(equation: str, *operands: Value) -> Value:
    """As `numpy.einsum`. Axes of size 1 broadcast."""
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    written = inputs.split(",")
    if len(written) != len(operands):
        raise GraphError(f"the equation {equation!r} does not have {len(operands)} operands")
    labels = [_labels(text, x.ndim) for text, x in zip(written, operands)]
    counts = collections.Counter(label for term in labels for label in term)
    if not arrow:
        output = "..." + "".join(sorted(label for label, n in counts.items() if isinstance(label, str) and n == 1))
    unnamed = sum(isinstance(label, int) for label in counts) if "..." in output else 0
    return contract(list(zip(operands, labels)), _labels(output, len(output.replace("...", "")) + unnamed))


def contract(terms: Sequence[Term], result: Sequence[Label]) -> Value:
    """Multiplies tensors whose axes are labelled, from left to right, and sums over the labels that `result` lacks."""
    sizes: dict[Label, Size] = {}
    for x, labels in terms:
        sizes.update((label, size) for label, size in zip(labels, x.shape) if sizes.get(label, 1) == 1)
    if len(set(result)) != len(result) or not sizes.keys() >= set(result):
        raise GraphError(f"the result's labels {list(result)} must be distinct, and each must label an operand")
    product, *pending = (_distinct_axes(x, labels, sizes) for x, labels in terms)
    while pending:
        other, *pending = pending
        product = _multiply(product, other, {*result, *(label for _, labels in pending for label in labels)}, sizes)
    kept = _summed(product, set(result))
    return _arranged(kept, [[label] if label in kept[1] else [] for label in result], sizes)


def _labels(text: str, ndim: int) -> list[Label]:
    """The axes under an ellipsis are numbered from the right."""
    before, ellipsis, after = text.partition("...")
    unnamed = ndim - len(before + after)
    if unnamed < 0 or (unnamed and not ellipsis) or not all(map(str.isalpha, before + after)):
        raise GraphError(f"the subscripts {text!r} do not fit a tensor with {ndim} axes")
    return [*before, *range(-unnamed, 0), *after]


def _distinct_axes(x: Value, labels: list[Label], sizes: dict[Label, Size]) -> Term:
    """Drops the axes of size 1, and takes the diagonal of those that share a label."""
    labels = [label for label, size in zip(labels, x.shape) if size != 1]
    x = coerce(reshape(x, [size for size in x.shape if size != 1]), [sizes[label] for label in labels])
    distinct = list(dict.fromkeys(labels))
    return view(x, [sizes[d] for d in distinct], lambda *i: [i[distinct.index(label)] for label in labels]), distinct


def _summed(term: Term, needed: set[Label]) -> Term:
    x, labels = term
    axes = [axis for axis, label in enumerate(labels) if label not in needed]
    return reduction.sum(x, axes) if axes else x, [label for label in labels if label in needed]


def _arranged(term: Term, groups: Sequence[Sequence[Label]], sizes: dict[Label, Size]) -> Value:
    """One axis for each group of labels."""
    x, labels = term
    ordered = transpose(x, [labels.index(label) for group in groups for label in group])
    return reshape(ordered, [sym.product(sizes[label] for label in group) for group in groups])


def _multiply(a: Term, b: Term, needed: set[Label], sizes: dict[Label, Size]) -> Term:
    a, b = _summed(a, needed.union(b[1])), _summed(b, needed.union(a[1]))
    batch, inner = ([label for label in a[1] if label in b[1] and (label in needed) == kept] for kept in (True, False))
    rows, columns = ([label for label in own[1] if label not in other[1]] for own, other in ((a, b), (b, a)))
    lead = [[label] for label in batch]
    left, right = _arranged(a, [*lead, rows, inner], sizes), _arranged(b, [*lead, inner, columns], sizes)
    labels = [*batch, *rows, *columns]
    return reshape(matmul(left, right) if inner else left * right, [sizes[label] for label in labels]), labels
