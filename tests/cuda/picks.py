"""Ways to pick one of a kernel's candidates, in place of the tuner."""

import dataclasses

from truefuse.backends.cuda import backend
from truefuse.backends.cuda.templates.attention.warp_specialised import WarpSpecialisedAttention
from truefuse.backends.cuda.templates.matmul.pipelined import PipelinedMatmul
from truefuse.backends.cuda.templates.matmul.tiles import Tiles
from truefuse.backends.cuda.templates.matmul.warp_specialised import WarpSpecialisedMatmul, takes_halos
from truefuse.ir import DType


def first(found):
    return found[0]


def last(found):
    return found[-1]


def having(*words):
    """The first candidate whose label has these words, for the kernels that have one."""

    def pick(found):
        return next((x for x in found if all(word in x.label for word in words)), found[0])

    pick.__name__, pick.words = " ".join(words), words
    return pick


def pipelined(m, n, k, *, stages, warps=4, **options):
    return _exactly(PipelinedMatmul(m, n, k, warps, stages, tf32=False, **options))


def warp_specialised(m, n, k, *, stages, warps=4, runs=0, halo=0, **options):
    """`runs` and `halo` are the vector and the taps that some layer is to get."""
    steps = {WarpSpecialisedMatmul.in_runs: runs, WarpSpecialisedMatmul.with_halo: halo and takes_halos()}
    wanted = WarpSpecialisedMatmul(m, n, k, warps, stages, tf32=False, tma=True, **options)
    pick = _exactly(wanted, *filter(steps.get, steps))
    pick.words = [word for word, is_asked in zip((f"vector={runs}", f"taps={halo}"), steps.values()) if is_asked]
    return pick


def attending(queries, keys, stages=2, **options):
    def pick(found):
        best = found[0]
        if not any(isinstance(x.template, WarpSpecialisedAttention) for x in found):
            return best
        template = WarpSpecialisedAttention(queries, keys, stages, **options)
        return dataclasses.replace(best, template=template, machine=dataclasses.replace(best.machine, processors=2))

    pick.__name__, pick.words = f"attending {queries} {keys} {' '.join(options)}", ["WarpSpecialisedAttention"]
    return pick


def _exactly(wanted, *steps):
    """Tiles that the cost model proposes only for sizes too large to test, on a card of two multiprocessors."""

    def pick(found):
        best = found[0]
        if not isinstance(best.template, Tiles):
            return best
        tiles = dataclasses.replace(wanted, tf32=best.kernel.dtype is DType.F32 and best.template.tf32)
        tiles = tiles.with_tma(best.kernel) if tiles.tma else tiles
        assert tiles, "TMA cannot fetch this layer"
        for step in steps:
            tiles = step(tiles, best.kernel) or tiles
        return dataclasses.replace(best, template=tiles, machine=dataclasses.replace(best.machine, processors=2))

    return pick


def only(pick, monkeypatch):
    """Leaves a real build no other candidate."""
    every = backend.candidates
    monkeypatch.setattr(backend, "candidates", lambda *args: [pick(every(*args))])
