"""Lets kernels that leave the memory idle, such as norms, bring the weights of later ones into the L2 cache."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from truefuse.backends.cuda.overlap import whole_weights
from truefuse.ir import sym
from truefuse.schedule.body import Arg
from truefuse.schedule.task import Buffer, Task

DISTANCE, ANY, _MOST_EACH = 0, False, 12 << 20
_HEAVY, _CACHED_BYTES = 1 << 18, 24 << 20


def with_lookahead(tasks: Sequence[Task]) -> list[Task]:
    result = list(tasks)
    heavy = [[task.buffers[x.position] for x in whole_weights(task.kernel) if _bytes(x) >= _HEAVY] for task in tasks]
    if not DISTANCE or sum(map(_bytes, {x for own in heavy for x in own})) < _CACHED_BYTES:
        return result
    room = [_MOST_EACH] * len(tasks)
    for position, own in enumerate(heavy):
        for weight in own:
            for host in reversed(range(max(position - 6, 0), position - DISTANCE + 1)):
                between = {x for task in tasks[host:position] for x in task.buffers}
                if weight in between or sum(min(_bytes(x), _CACHED_BYTES // 2) for x in between) > _CACHED_BYTES:
                    break
                if (ANY or not heavy[host]) and room[host] >= min(_bytes(weight), _MOST_EACH):
                    result[host] = _fetching(result[host], weight, min(_bytes(weight), _MOST_EACH))
                    room[host] -= _bytes(weight)
                    break
    return result


def _fetching(task: Task, weight: Buffer, size: int) -> Task:
    arg = Arg(len(task.buffers), weight.dtype, size // weight.dtype.itemsize, constant=True)
    return Task(dataclasses.replace(task.kernel, args=(*task.kernel.args, arg)), (*task.buffers, weight), task.sources)


def _bytes(x: Arg | Buffer) -> int:
    return sym.hint(x.size) * x.dtype.itemsize
