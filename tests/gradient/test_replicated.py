"""`replicated=`: what it can name, and what happens if it is left out."""

import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_allclose
from support import comm, line_of, random, rank, size

import mpiad
from mpiad import ops


def total(x):
    return ops.allreduce(x, MPI.SUM) if isinstance(x, jax.Array) else comm.allreduce(x)


def misfit(p):
    return total(((p["nu"] - 3.0 * rank) ** 2 * p["u"]).sum())


MODES = {
    "recorded": (np, {}, lambda fn: fn),
    "replayed": (np, {"jit": True}, lambda fn: fn),
    "traced": (jnp, {}, lambda fn: fn),
    "under_jit": (jnp, {}, jax.jit),
}


@pytest.mark.ranks(3)
@pytest.mark.parametrize("mode", MODES)
def test_an_equal_number_with_unequal_shares_is_an_error_unless_declared(mode):
    xp, options, wrap = MODES[mode]

    def made(**more):
        return wrap(mpiad.grad(misfit, **options, **more))  # <-

    def at(nu):
        return {"nu": xp.array(nu)[()], "u": xp.ones(2)}

    undeclared, shares = made(), 4 * (1 - 3.0 * np.arange(size))
    assert made(replicated=())(at(1.0))["nu"] == shares[rank]
    declared = made(replicated="nu")(at(1.0))
    assert (declared["nu"], declared["u"][0]) == (shares.sum(), (1 - 3 * rank) ** 2)
    assert undeclared(at(2.0 * rank))["nu"] == -4 * rank
    kind = jax.errors.JaxRuntimeError if wrap is jax.jit else mpiad.Error
    with pytest.raises(
        kind,
        match=rf"(?s){line_of(made)}.*0\['nu'\] is equal.* 4.0 on rank 0 and -8.0.*replicated=",
    ):
        jax.block_until_ready(undeclared(at(1.0)))
    if wrap is jax.jit:
        mpiad.compat.forget_failed_effects()


@pytest.mark.ranks(3)
def test_an_equal_array_is_mentioned_once_and_a_constant_one_never(capfd):
    weights = random(40)
    gradient, ramp = mpiad.grad(lambda x, s: total(weights @ x + s), (0, 1)), np.arange(40.0)
    spike = np.where(ramp == 7, rank, 0.0)  # It differs only between the elements that are sampled.
    for x in (np.ones(40), ramp + rank, spike, ramp + spike):
        gradient(x, 1.0)
    assert "replicated=" not in capfd.readouterr().err
    for x in (ramp, 2 * ramp):
        assert_allclose(gradient(x, 1.0)[0], weights)
    assert capfd.readouterr().err.count("Argument 0 is equal on all ranks") == (rank == 0)


@pytest.mark.ranks(3)
def test_entries_by_name_and_by_path_in_every_call(tmp_path):
    def fn(scale, p):
        return total((scale * p["inner"]["w"] ** 2 * p["inner"]["u"] * p["nu"]).sum())

    p = {"nu": np.array(2.0), "inner": {"w": np.full(1, 3.0), "u": np.full(1, 1.0 + rank)}}
    named, expected = ["nu", (-1, "inner", "w")], [18, 2 * 6 * 6, 9 * 6]

    def assert_right(gradient):
        assert [np.asarray(leaf).item() for leaf in jax.tree.leaves(gradient)] == expected

    assert_right(mpiad.grad(fn, 1, replicated=named)(1.0, p))
    assert_right(mpiad.vjp(fn, 1.0, p, replicated=named)[1](float(rank == 0))[1])
    assert_right(
        jax.grad(mpiad.differentiable(fn, replicated=named), 1)(1.0, jax.tree.map(jnp.asarray, p))
    )
    mpiad.adjoint_source(fn, 1.0, p, argnums=1, replicated=named).save(
        path := tmp_path / "adjoint.py"
    )
    assert_right(runpy.run_path(str(path))["value_and_grad"](1.0, p)[1])
    with pytest.raises(mpiad.Error, match=r"\['u'\] is named in replicated=, but"):
        mpiad.vjp(fn, 1.0, p, replicated="inner")
    with pytest.raises(mpiad.Error, match="disagree on replicated="):
        mpiad.grad(fn, replicated=() if rank else None)(1.0, p)


@pytest.mark.parametrize(
    ("named", "text"),
    [
        (1.5, "must hold the positions"),
        ([("a", 0)], "must hold the positions"),
        (2, "names argument 2, but 2 were passed"),
        ("c", "no argument is a dict with that key"),
        ("a", r"arguments 0 and 1 both have.*\[\(0, 'a'\)\]"),
        ((1, "b"), r"all of argument 1, and also.*\[\(1, 'b'\)\]"),
        ([(0, "b")], "argument 0 has no array or float there"),
    ],
)
def test_a_name_that_is_wrong_or_ambiguous(named, text):
    with pytest.raises(mpiad.Error, match=f"(?s){text}"):
        mpiad.grad(lambda p, q: p["a"], (0, 1), replicated=named)({"a": 1.0}, {"a": 1.0, "b": 1.0})
