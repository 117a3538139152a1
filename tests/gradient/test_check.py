"""`mpiad.check` passes right gradients, and fails wrong ones on every rank."""

import ctypes

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import comm, left, line_of, random, rank, right, score

import mpiad

pytestmark = pytest.mark.ranks(3)


def test_a_right_gradient_has_second_order_remainders(capsys):
    def fn(x, scale):
        return score(scale * np.sin(comm.sendrecv(x, right, source=left)) * mpiad.constant(x))

    table = str(mpiad.check(fn, random(4), 1.5, argnums=(0, 1), replicated=1))
    orders = [float(line.split()[2]) for line in table.splitlines() if line.startswith("    1e-04")]
    np.testing.assert_allclose(orders, [2, 2], atol=0.1)
    assert (table in capsys.readouterr().out) == (rank == 0)


WORK = np.zeros(1)
# It has no source.
FIRST = eval(f"lambda: ctypes.c_double.from_address({WORK.ctypes.data}).value", {"ctypes": ctypes})


def through_an_address(x):
    WORK[0] = x[0]
    scale = FIRST() if rank == 1 else 1.0
    return score(x * scale)  # <-


def test_a_leak_is_found_at_the_line_that_uses_it():
    with pytest.raises(mpiad.LostDerivative, match=line_of(through_an_address)):
        mpiad.check(through_an_address, random(3))


def test_a_rule_that_is_wrong_on_one_rank():
    @jax.custom_jvp
    def square(x):
        return x * x

    square.defjvp(
        lambda primals, tangents: (
            primals[0] ** 2,
            (2.5 if rank == 2 else 2) * primals[0] * tangents[0],
        )
    )
    with pytest.raises(mpiad.Error, match="finite differences give"):
        mpiad.check(lambda x: square(x).sum(), jnp.asarray(random(1), jnp.float32), objective="sum")


def test_a_function_with_state_is_told_apart_from_a_wrong_gradient():
    calls = []

    def fn(x):
        calls.append(x)
        return score(x * len(calls))

    with pytest.raises(mpiad.Error, match="for the same arguments"):
        mpiad.check(fn, random(3))


def test_global_random_numbers_are_repeated():
    assert "passes" in str(mpiad.check(lambda x: score(x * np.random.rand(3)), random(3)))
