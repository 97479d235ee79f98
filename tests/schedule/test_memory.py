"""The memory plan, against a brute-force account of which launches could run at the same time."""

import itertools
import random

import pytest

from truefuse.engine.plan import Space
from truefuse.ir import DType
from truefuse.schedule.memory import Access, plan_memory
from truefuse.schedule.task import Buffer


def random_launches(seed):
    draw, buffers, launches = random.Random(seed), [], []
    for _ in range(25):
        read = draw.sample(buffers[-5:], min(len(buffers), draw.randint(0, 2)))
        buffers.append(Buffer(Space.SLOT, DType.F32, draw.randint(1, 50)))
        launches.append(Access([*read, buffers[-1]], frozenset(buffers[-1:])))
    return launches


@pytest.mark.parametrize("concurrent", [False, True])
@pytest.mark.parametrize("seed", range(20))
def test_buffers_share_a_slot_only_if_one_is_finished_before_the_other_begins(seed, concurrent):
    launches = random_launches(seed)
    plan = plan_memory(launches, concurrent)
    earlier = []
    for after in plan.after:
        earlier.append(set(after).union(*(earlier[i] for i in after)))
    users = {buffer: [i for i, x in enumerate(launches) if buffer in x.buffers] for buffer in plan.slot_of}
    assert all(writer in earlier[reader] for writer, *readers in users.values() for reader in readers)
    for first, second in itertools.combinations(users, 2):
        if plan.slot_of[first] == plan.slot_of[second]:
            assert set(users[first]) <= earlier[users[second][0]]
    assert all(plan.slots[slot] >= 4 * buffer.size for buffer, slot in plan.slot_of.items())


def test_a_chain_needs_two_slots_and_branches_stay_independent():
    a, b, c, d = (Buffer(Space.SLOT, DType.U8, 8) for _ in range(4))
    chain = [Access([a], frozenset([a])), *(Access([x, y], frozenset([y])) for x, y in [(a, b), (b, c), (c, d)])]
    assert plan_memory(chain, concurrent=True).slots == (8, 8)
    fork = [chain[0], chain[1], Access([a, c], frozenset([c])), Access([b, c, d], frozenset([d]))]
    assert plan_memory(fork, concurrent=True).after == ((), (0,), (0,), (1, 2))
