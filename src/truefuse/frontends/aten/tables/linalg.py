"""Determinants, inverses, linear systems and grouped products."""

from __future__ import annotations

from truefuse import ops
from truefuse.errors import UnsupportedError
from truefuse.frontends.aten.registry import converts
from truefuse.ir import DType, Value, sym

_TALLEST_TILE = 128

converts("linalg_det", "det")(ops.det)


@converts("_linalg_det")
def det_with_factors(x: Value) -> tuple[Value, None, None]:
    return ops.det(x), None, None


@converts("linalg_slogdet", "slogdet")
def slogdet(x: Value) -> list[Value]:
    factors, _ = ops.eliminate(x)
    sign = ops.prod(ops.sign(factors), -1)
    return [ops.cast(part, x.dtype) for part in (sign, ops.sum(ops.log(ops.abs(factors)), -1))]


@converts("_linalg_slogdet")
def slogdet_with_factors(x: Value) -> list[Value | None]:
    return [*slogdet(x), None, None]


@converts("linalg_solve_ex")
def solve_ex(x: Value, sides: Value, *, left: bool, check_errors: bool) -> tuple[Value, Value]:
    """With the position, from 1, of the first zero pivot of each matrix, or 0 for a regular one."""
    is_vector = sides.ndim == 1 or sides.shape == x.shape[:-1]
    given = ops.expand_dims(sides, -1) if is_vector else sides
    factors, y = ops.eliminate(*((x, given) if left else (ops.swapaxes(x, -1, -2), ops.swapaxes(given, -1, -2))))
    y = y if left else ops.swapaxes(y, -1, -2)
    singular = ops.equal(ops.view(factors, x.shape[:-1], lambda *i: (*[0] * (factors.ndim - len(i)), *i)), 0)
    if check_errors:
        ops.check(~singular, "a matrix is singular")
    info = ops.where(ops.any(singular, -1), ops.cast(ops.argmax(singular, -1), DType.I32) + 1, 0)
    return ops.cast(ops.squeeze(y, -1) if is_vector else y, x.dtype), info


@converts("_linalg_solve_ex")
def solve_with_factors(x: Value, sides: Value, **options: bool) -> tuple[Value, None, None, Value]:
    y, info = solve_ex(x, sides, **options)
    return y, None, None, info


@converts("linalg_solve")
def solve(x: Value, sides: Value, *, left: bool) -> Value:
    return solve_ex(x, sides, left=left, check_errors=True)[0]


@converts("linalg_solve_triangular")
def solve_triangular(x: Value, sides: Value, *, upper: bool, left: bool, unitriangular: bool) -> Value:
    if left:
        return ops.cast(ops.solve_triangular(x, sides, upper, unitriangular), x.dtype)
    x, sides = (ops.swapaxes(part, -1, -2) for part in (x, sides))
    return ops.swapaxes(solve_triangular(x, sides, upper=not upper, left=True, unitriangular=unitriangular), -1, -2)


@converts("linalg_inv_ex")
def inverse_ex(x: Value, *, check_errors: bool) -> tuple[Value, Value]:
    unit = ops.cast(ops.equal(ops.iota(x.shape, lambda *i: i[-1] - i[-2]), 0), x.dtype)
    return solve_ex(x, unit, left=True, check_errors=check_errors)


@converts("linalg_inv", "inverse")
def inverse(x: Value) -> Value:
    return inverse_ex(x, check_errors=True)[0]


@converts("_linalg_check_errors")
def check_errors(info: Value, name: str, *, is_matrix: bool) -> None:
    ops.check(ops.equal(info, 0), f"{name} failed on a matrix")


@converts("_grouped_mm")
def grouped_matmul(x: Value, weights: Value, ends: Value | None, bias: Value | None, dtype: DType | None) -> Value:
    """Multiplies each run of rows by its own matrix, as a mixture of experts does. Rows after the last run give zeros.

    The runs are cut into tiles of one height. There is a bound on how many, so the host need not read `ends`.
    """
    if weights.ndim != 3 or bias is not None:
        raise UnsupportedError("only groups of rows with a matrix each, and no bias, are supported")
    if ends is None:
        return ops.cast(ops.matmul_wide(x, weights), dtype or x.dtype)
    (rows, width), groups = x.shape, weights.shape[0]
    height = min(max(sym.hint(rows) // sym.hint(groups), 1), _TALLEST_TILE)
    stops = ops.cast(ends, DType.I64)
    starts = ops.view(stops, stops.shape, lambda i: [i - 1], fill=0)
    tiles = (stops - starts + (height - 1)) / height
    tile_stops = ops.cumsum(tiles, 0)
    # How far each group's rows move when every group starts on a tile of its own.
    shifts = (tile_stops - tiles) * height - starts
    count = (rows + groups * (height - 1)) // height
    group = ops.expand_dims(ops.searchsorted(tile_stops, ops.arange(count), right=True), (1, 2))
    sources = ops.iota((count, height, 1), lambda tile, row, _: tile * height + row) - ops.gather(shifts, [group], 0)
    left = ops.gather(x, [sources, ops.arange(width)], 0)
    right = ops.gather(weights, [group, *(ops.positions(weights.shape[1:], axis) for axis in (0, 1))], 0)
    products = ops.reshape(ops.matmul_wide(left, right), (count * height, weights.shape[2]))
    row = ops.positions((rows, 1), 0)
    places = row + ops.gather(shifts, [ops.searchsorted(stops, row, right=True)], 2**40)
    return ops.cast(ops.gather(products, [places, ops.arange(weights.shape[2])], 0), dtype or x.dtype)
