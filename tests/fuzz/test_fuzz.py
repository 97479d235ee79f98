"""A few random programs, and the reduced cases of the faults that `python -m sweeps.fuzz` has found."""

import pytest

from sweeps.fuzz import outcome, program_for
from sweeps.fuzzing import check as checking
from sweeps.fuzzing.program import Program
from sweeps.fuzzing.shrink import shrink
from truefuse.ir import scalar

CASES = {
    "a bound outside an integer type acts as in the installed PyTorch": """
        x = given((5, 5), "uint8")
        y = x.clamp(-9, 9)
        return y
    """,
    "a padded row is no bias to merge": """
        x = given((3, 8), "float32")
        w = weight((8, 8), "float32")
        u = weight((8, 8), "float32")
        b = weight((1, 8), "float32")
        p = (x @ w + F.pad(b, [0, 0, 0, 2])).t() + 1  # rounds
        q = (x @ u).t() + 1  # rounds
        return p, q
    """,
    "a comparison of scalars meets a tile": """
        x = given((6, 6), "float32")
        y = given((6, 1), "float32")
        a = x.copy_(y)
        b = a + 1
        c = b.argmax(0, keepdim=False)
        return c
    """,
    "a kernel needs fewer sizes than its input has": """
        n = sizes(13, 4, 8)
        m = sizes(19, 2, 35)
        x = given((m, n, 5), "float16")
        y = x[x.flatten()[: x.shape[0]] > 0].sum(0)  # rounds
        return y
    """,
    "one index masks a row of atomics": """
        x = given((2, 7, 32, 2), "float32")
        u = given((2, 8, 32, 2), "float32")
        i = given((8,), "int64", below=7)
        y = x.index_add(1, i, u)  # rounds
        return y
    """,
}


@pytest.mark.parametrize("name", CASES)
def test_reduced_case(name, device):
    checking.check(Program.parse(CASES[name]), device)


@pytest.mark.parametrize("name", CASES)
def test_reduced_case_in_the_triton_interpreter(name):
    checking.check(Program.parse(CASES[name]), "triton")


def assert_all_pass(device, seeds):
    results = {seed: outcome(program_for(seed, device), device, seed) for seed in seeds}
    assert {seed: result for seed, result in results.items() if result[0] not in ("passed", "skipped")} == {}
    assert sum(kind == "passed" for kind, _ in results.values()) >= len(results) * 0.75


@pytest.mark.parametrize("first", [0, 6, 12, 18])
def test_random_programs(device, first):
    assert_all_pass(device, range(first, first + 6))


def test_random_programs_in_the_triton_interpreter():
    assert_all_pass("triton", range(24, 28))


def test_a_seed_gives_one_program_that_survives_as_text():
    for seed in range(20):
        program = program_for(seed, "cpu")
        assert program == program_for(seed, "cpu") == Program.parse(str(program))


def test_a_small_planted_error_is_found_and_shrunk(monkeypatch):
    program = Program.parse("""
        n = sizes(5, 1, 17)
        x = given((n, 9), "float32", order=(1, 0))
        w = weight((9, 4), "float32")
        a = x @ w  # rounds
        b = a.tanh()  # rounds
        c = b.sum(0)  # rounds
        d = x.relu()
        return c, d
    """)
    checking.check(program, "numpy")
    right = scalar.apply
    monkeypatch.setattr(scalar, "apply", lambda fn, *args: right(fn, *args) * (1 + 1e-3 * (fn == "tanh")))
    smallest = shrink(program, lambda smaller: outcome(smaller, "numpy", 0)[0] == "wrong values")
    assert str(smallest) == 'a = given((5, 4,), "float32")\nb = a.tanh()  # rounds\nreturn b'
