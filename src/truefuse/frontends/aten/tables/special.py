"""Special functions."""

from __future__ import annotations

import functools

from truefuse import ops
from truefuse.frontends.aten.promotion import floating
from truefuse.frontends.aten.registry import converts
from truefuse.frontends.aten.tables.arithmetic import declare, in_float
from truefuse.ir import Value

declare("erfinv special_erfinv prims.erf_inv", ops.erfinv, in_float)
declare("special_ndtri prims.ndtri", ops.ndtri, in_float)
declare("special_erfcx prims.erfcx", ops.erfcx, in_float)
declare("digamma special_digamma special_psi prims.digamma", ops.digamma, in_float)
for _order, _names in enumerate(("i0 special_i0", "special_i1")):
    _bessel = functools.partial(ops.bessel_i, order=_order)
    declare(f"{_names} special_modified_bessel_i{_order} prims.bessel_i{_order}", _bessel, in_float)
    declare(f"special_i{_order}e prims.bessel_i{_order}e", functools.partial(_bessel, scaled=True), in_float)
declare("special_zeta prims.zeta", ops.zeta, in_float)


@converts("polygamma", "special_polygamma")
def polygamma(order: int, x: Value) -> Value:
    return ops.polygamma(order, ops.cast(x, floating(x.dtype)))
