"""The arguments and results of grad, value_and_grad and vjp, for both front ends."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_allclose
from support import comm, left, random, rank, right, size

import mpiad
from mpiad import ops

front_ends = pytest.mark.parametrize("xp", [np, jnp], ids=["recorded", "traced"])


def total(x, over=None):
    return (
        ops.allreduce(x, MPI.SUM, comm=over)
        if isinstance(x, jax.Array)
        else (over or comm).allreduce(x)
    )


def shifted(x):
    return (
        ops.sendrecv(x, x, left, right)
        if isinstance(x, jax.Array)
        else comm.sendrecv(x, right, source=left)
    )


@pytest.mark.ranks(3)
@front_ends
@pytest.mark.parametrize(
    ("objective", "value", "gradient"),
    [("sum", 84, [26, 38, 50]), ("mean", 28, [26 / 3, 38 / 3, 50 / 3]), (2, 42, [6, 12, 32])],
)
def test_explicit_objectives(xp, objective, value, gradient):
    got = mpiad.value_and_grad(lambda x: x * total(x**2), objective=objective)(
        xp.array([1.0 + rank])
    )
    assert_allclose(got[0], value, rtol=1e-6)
    assert_allclose(got[1], [gradient[rank]], rtol=1e-6)


@pytest.mark.ranks(3)
@front_ends
def test_the_one_value_counts_once(xp):
    def on_one_rank(x):
        result = total(x**2)
        return result if rank == 1 else None

    for fn in (lambda x: total(x**2), on_one_rank):
        assert [float(n) for n in mpiad.value_and_grad(fn)(xp.array(1.0 + rank))] == [
            14,
            2 + 2 * rank,
        ]


@pytest.mark.ranks(3)
@front_ends
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x,
        shifted,
        lambda x: total(x) * x,
        lambda x: total(x) * (1 + rank),
        lambda x: (total(x), None)[rank == 2],
        lambda x: total(x * (np.arange(3) == rank))[rank],
        lambda x: [mpiad.constant, abs, abs][rank](total(x)),
    ],
    ids=[
        "local",
        "received",
        "local_factor",
        "passive_factor",
        "two_of_three",
        "own_element",
        "constant_on_one",
    ],
)
def test_an_ambiguous_objective_is_refused_even_if_the_numbers_are_equal(xp, fn):
    with pytest.raises(mpiad.Error, match=r"(?s)objective=.*replicated="):
        mpiad.grad(fn)(xp.array(1.0))


@pytest.mark.ranks(4)
@front_ends
def test_sub_communicators(xp):
    row, column, x = comm.Split(rank // 2), comm.Split(rank % 2), xp.array(1.0)
    assert mpiad.grad(lambda x: total(total(3 * x, row), column))(x) == 3
    with pytest.raises(mpiad.Error, match="objective="):
        mpiad.grad(lambda x: total(x, row))(x)
    both = mpiad.value_and_grad(lambda x: total(rank * x, row), replicated=(), comm=row)
    assert both(x) == ([1, 5][rank // 2], rank)
    with pytest.raises(mpiad.Error, match="not in comm="):
        mpiad.grad(total, comm=row)(x)
    row.Free()
    column.Free()


@pytest.mark.ranks(3)
@front_ends
def test_replicated_arguments(xp):
    gradient = mpiad.grad(lambda x, k: total(k * x) + k**2, (0, 1), replicated=(1,))
    assert gradient(xp.array(1.0 + rank), 0.5) == (0.5, 7)
    with pytest.raises(mpiad.Error, match="differs from rank 0's"):
        gradient(xp.array(1.0), 0.5 + rank)
    with pytest.raises(mpiad.Error, match="differs from rank 0's"):
        gradient(xp.array(1.0), [np.float32, np.float16][rank == 1](0.5))


@pytest.mark.ranks(3)
@front_ends
def test_losses_on_local_data_that_are_equal_at_zero_weights_are_refused(xp):
    data = np.array([1.0, -3.0, 7.0])

    def loss(w, mine):
        return xp.log(1 + xp.exp(-w * mine[rank])) + total(w) * 0

    with pytest.raises(mpiad.Error, match="different functions"):
        mpiad.grad(loss, replicated=0)(xp.array(0.0), data)
    assert_allclose(mpiad.grad(loss, replicated=0, objective="sum")(xp.array(0.0), data), -2.5)


@pytest.mark.ranks(3)
@front_ends
def test_one_function_written_in_two_ways_is_shared(xp):
    def fn(x):
        shared = total(x)
        return shared**2 if rank else shared * shared

    assert mpiad.grad(fn)(xp.array(1.0)) == 6


@pytest.mark.ranks(2)
@front_ends
def test_pytrees_keywords_and_aux(xp):
    def fn(label, tree, *, power):
        result = total(xp.sum(tree["a"] ** power) * tree["b"][0])
        return result, {"label": label, "twice": 2 * tree["a"]}

    tree = {"a": xp.array([1.0, 2.0]), "b": (3.0, None, xp.zeros((2, 0)))}
    (value, aux), gradient = mpiad.value_and_grad(fn, -1, True)("name", tree, power=2)
    assert (value, aux["label"], aux["twice"].tolist()) == (30, "name", [2, 4])
    assert jax.tree.structure(gradient) == jax.tree.structure(tree)
    assert (gradient["a"].tolist(), gradient["b"][0], gradient["b"][2].shape) == (
        [6, 12],
        5,
        (2, 0),
    )
    assert mpiad.grad(fn, (1,), has_aux=True)("other", tree, power=1)[1]["label"] == "other"


@pytest.mark.ranks(3)
@front_ends
def test_vjp_can_be_pulled_back_again_and_again(xp):
    def fn(x, s):
        return {"y": x * shifted(x**2), "z": (s * x[0], 3)}

    x = xp.array([1.0 + rank])
    output, pullback = mpiad.vjp(fn, x, 2.0)
    assert_allclose(output["y"], (1 + rank) * (1 + left) ** 2)
    for scale in (1, 10):
        x_bar, s_bar = pullback({"y": xp.array([scale * (1.0 + rank)]), "z": (1.0, None)})
        assert_allclose(x_bar, scale * (1 + rank) * ((1 + left) ** 2 + 2 * (1 + right) ** 2) + 2)
        assert s_bar == 1 + rank
    with pytest.raises(mpiad.Error, match="Pass one like the output"):
        pullback({"y": xp.ones(1 + (rank == 1)), "z": (1.0, None)})


def test_vjp_does_not_mind_later_writes_to_its_arrays():
    x = np.array([2.0])
    y, pullback = mpiad.vjp(lambda x: x**3, x)
    x[:] = y[:] = 0
    assert pullback(np.ones(1))[0] == 12


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_numpy_goes_in_and_comes_out(dtype):
    def overwrite(x, s):
        x *= s
        return np.sum(x * x)

    x = np.asfortranarray(random(2, 3).astype(dtype))
    before = x.copy()
    value, (x_bar, s_bar) = mpiad.value_and_grad(overwrite, (0, 1))(x, 1.0)
    assert (type(value), type(x_bar), x_bar.dtype, type(s_bar)) == (
        dtype,
        np.ndarray,
        dtype,
        np.float64,
    )
    assert x_bar.flags.writeable
    assert_allclose(x_bar, 2 * x, rtol=4 * np.finfo(dtype).eps)
    assert (x == before).all()
    assert jnp.ones(1).dtype == jnp.float32


def test_one_object_passed_twice_is_two_variables():
    x, s = np.ones(1), 2.0
    assert mpiad.grad(lambda a, b, c, d: a[0] + 2 * b[0] + 3 * c + 4 * d, (0, 1, 2))(
        x, x, s, s
    ) == (1, 2, 3)


def test_side_effects_happen_once_a_call_and_changed_globals_are_seen():
    calls, weights = [], np.ones(1)

    def fn(x):
        calls.append(x)
        return weights @ x

    gradient = mpiad.grad(fn)
    assert gradient(np.ones(1)) == 1
    weights[0] = 7
    assert gradient(np.ones(1)) == 7
    assert len(calls) == 2


@front_ends
def test_constant(xp):
    assert (
        mpiad.grad(lambda x: x * mpiad.constant({"x": x})["x"] * mpiad.constant(x * 1))(
            xp.array(3.0)
        )
        == 9
    )


@pytest.mark.ranks(2)
def test_only_one_rank_has_to_compile():
    gradient = mpiad.grad(lambda x: total(x.sum() * shifted(x[0])))
    for length in (2, 2 + rank, 2):
        assert gradient(np.ones(length))[1] == 1


@pytest.mark.ranks(2)
def test_a_fault_on_one_rank_is_raised_on_all():
    def fails_late(x):
        result = total(x)
        return result / (1 // (1 - rank))

    with pytest.raises(mpiad.Error, match=r"(?s)rank 1, .*dtype int64"):
        mpiad.grad(total)([1.0, 1][rank])
    with pytest.raises(mpiad.Error, match="disagree on objective="):
        mpiad.grad(total, objective=rank)(1.0)
    with pytest.raises(mpiad.Error, match="disagree on the front end"):
        mpiad.grad(total)([np, jnp][rank].ones(1))
    with jax.enable_x64(bool(rank)), pytest.raises(mpiad.Error, match="disagree on jax_enable_x64"):
        mpiad.grad(total)(jnp.ones(1))
    with pytest.raises(
        [mpiad.Error, ZeroDivisionError][rank], match=["Rank 1 raised", "by zero"][rank]
    ):
        mpiad.grad(fails_late)(1.0)
    assert mpiad.grad(total)(1.0) == 1


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda: mpiad.grad(1.0), "Expected a function"),
        (lambda: mpiad.grad(abs, argnums="x"), "argnums must be"),
        (lambda: mpiad.grad(abs, argnums=1)(1.0), "argnums names argument 1"),
        (lambda: mpiad.grad(abs, argnums=(0, -1))(1.0), "twice"),
        (lambda: mpiad.grad(abs, objective="max"), "objective must be"),
        (lambda: mpiad.grad(abs, objective=size)(1.0), "the ranks are 0 to 0"),
        (lambda: mpiad.grad(abs, comm=0)(1.0), "intracommunicator"),
        (lambda: mpiad.grad(abs)({"n": np.arange(2)}), r"Argument 0\['n'\] has dtype int64"),
        (lambda: mpiad.grad(abs)("text"), "Argument 0 is a str"),
        (lambda: mpiad.grad(abs)(np.ones(2)), r"an array of shape \(2,\)"),
        (lambda: mpiad.grad(abs, has_aux=True)(1.0), "must return a pair"),
        (lambda: mpiad.grad(lambda x: (x, x))(1.0), "has_aux=True"),
        (lambda: mpiad.grad(lambda x: 1j * x)(1.0), "complex"),
        (lambda: mpiad.grad(lambda x: None)(1.0), "None on every rank"),
        (lambda: mpiad.grad(mpiad.grad(abs))(1.0), "already recording"),
        (lambda: jax.jit(mpiad.vjp(abs, 1.0)[1])(1.0), "Under jax.jit"),
        (lambda: jax.jit(lambda: mpiad.grad(abs)(1.0))(), "Under jax.jit"),
        (lambda: mpiad.grad(eval("lambda x: x"))(1.0), "needs the source"),
    ],
)
def test_bad_input(call, text):
    with pytest.raises(
        mpiad.Error, match=rf"(?s)rank 0, test_api.py:{call.__code__.co_firstlineno}\b.*{text}"
    ):
        call()


@pytest.mark.parametrize("fn", [lambda x: jnp.sin(x), lambda x: jnp.sin(x).item()])
def test_a_function_of_a_float_may_call_jax(fn):
    assert mpiad.grad(fn)(1.0) == pytest.approx(np.cos(1.0))
