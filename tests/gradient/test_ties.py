"""Gradients at special points: zeros, uniform fields and repeated arguments, where a path may hold
on no side.
"""

import math
import runpy
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from mpi4py import MPI
from support import comm, left, line_of, random, rank, right

import mpiad
from mpiad.gradient.evaluation import Evaluation

W = np.array([1.0, 2.0, 3.5, 5.0])
ZEROS, ONES = np.zeros(4), np.ones(4)


def local(transformation, *args, **options):
    return transformation(*args, comm=MPI.COMM_SELF, **options)


def split_in_a_loop(x):
    total = 0.0
    for w, u in zip(W, x):
        total += w * (max(u, 0.0) + min(0, u))
    return total


def clipped_in_place(x):
    positive = x.copy()
    positive[positive < 0] = 0
    return W @ (positive + np.minimum(x, 0))


def relu(u):
    return u if u > 0 else 0.0


def distances(x):
    return np.sqrt((x[:, None] - x[None, :]) ** 2)


def potential(x):
    r = distances(x)
    with np.errstate(divide="ignore"):
        return np.sum(np.where(r > 0, 1 / r, 0))


def named_mask(x):
    is_zero = x == 0
    safe = np.where(is_zero, 1, x)
    return W @ np.where(is_zero, 1, np.expm1(safe) / safe)


def patched_at_zero(x):
    is_zero = ~((x > 0) | (x < 0))
    safe = np.where(is_zero, 1, x)
    y = np.expm1(safe) / safe
    y[is_zero] = 1
    return W @ y


def with_a_tolerance(x):
    is_small = np.abs(x) < 1e-8
    safe = np.where(is_small, 1, x)
    return W @ np.where(is_small, 1, (np.exp(safe) - 1) / safe)


def slopes_of_pairs(slope):
    """Of a sum over both orders of all pairs of W's entries."""
    return 2 * np.array([sum(np.sign(a - b) * slope(abs(a - b)) for b in W if a != b) for a in W])


DIFFERENCES = np.diff(np.eye(4), axis=0).T @ W[1:]

# Each is smooth at its point, though it is written with kinks, roots or tests that are not.
SMOOTH = {
    "max and min": (lambda x: W @ (np.maximum(x, 0) + np.minimum(x, 0)), ZEROS, W),
    "softplus": (lambda x: W @ (np.maximum(x, 0) + np.log1p(np.exp(-abs(x)))), ZEROS, W / 2),
    "nested": (lambda x: W @ (np.maximum(np.maximum(x, 0), 0) - np.clip(x, 0, 1) + x), ZEROS, W),
    "Python's": (split_in_a_loop, ZEROS, W),
    "abs of a number": (
        lambda x: abs(x[0]) - 2 * max(x[0], 0) + math.fabs(-x[1]) - abs(x[1]),
        ZEROS,
        [-1, 0, 0, 0],
    ),
    "two wheres": (lambda x: W @ (np.where(x > 0, x, 0) + np.where(x < 0, x, 0)), ZEROS, W),
    "masks as factors": (lambda x: W @ ((x > 0) * x + x * (x < 0).astype(float)), ZEROS, W),
    "sign": (lambda x: W @ (np.sign(x) * abs(x)), ZEROS, W),
    "heaviside": (lambda x: W @ (x * np.heaviside(x, 0) + x * np.heaviside(-x, 0)), ZEROS, W),
    "a branch and a kink": (lambda x: relu(x[0]) + np.minimum(x, 0)[0], ZEROS, [1, 0, 0, 0]),
    "a mask and a kink": (clipped_in_place, ZEROS, W),
    "uniform": (
        lambda x: W[1:] @ (np.where((d := np.diff(x)) > 0, d, 0) + np.minimum(d, 0)),
        ONES,
        DIFFERENCES,
    ),
    "median of three": (
        lambda x: np.max(x[:3]) + np.median(x[:3]) - np.max(-x[:3]),
        ONES,
        [1, 1, 1, 0],
    ),
    "sorted": (lambda x: np.sum(np.sort(x)[:2]) - np.sum(np.sort(-x)[:2]), ONES, ONES),
    "where at zero": (lambda x: W @ np.where(x != 0, np.sin(x), 0), ZEROS, W),
    "a named mask": (named_mask, ZEROS, W / 2),
    "combined masks": (patched_at_zero, ZEROS, W / 2),
    "a tolerance": (with_a_tolerance, ZEROS, W / 2),
    "isclose": (lambda x: W @ np.where(np.isclose(x, 1), 1, x**2), ONES, 2 * W),
    "cube of a root": (lambda x: W @ np.cbrt(x) ** 3, ZEROS, W),
    "root of a cube": (lambda x: W @ np.cbrt(x**3), ZEROS, W),
    "square of a root": (
        lambda x: math.sqrt(x[0]) ** 2 + np.sum(np.sqrt(x) ** 3),
        ZEROS,
        [1, 0, 0, 0],
    ),
    "Chebyshev": (
        lambda x: W @ np.cos(3 * np.arccos(x)),
        np.array([1.0, -1, 1, 0]),
        W * [9, 9, 9, -3],
    ),
    "squared norm": (lambda x: np.linalg.norm(x - 1) ** 2 + W @ x, ONES, W),
    "drag": (
        lambda x: x[0] * np.hypot(x[0], x[1]) + x[2] * np.sqrt(x[2] ** 2 + x[3] ** 2) + x[3],
        ZEROS,
        [0, 0, 0, 1],
    ),
    "root of a clamp": (
        lambda x: np.sum(np.sqrt(np.maximum(x - 3, 0))),
        W,
        [0, 0, 0.5**0.5, 0.125**0.5],
    ),
    "root of a product": (
        lambda x: np.sum(np.sqrt((x - 3) * (x > 3))),
        W,
        [0, 0, 0.5**0.5, 0.125**0.5],
    ),
    "all distances": (lambda x: np.sum(distances(x)), W, slopes_of_pairs(lambda r: 1)),
    "discarded diagonal": (potential, W, slopes_of_pairs(lambda r: -1 / r**2)),
}


@pytest.mark.parametrize("name", SMOOTH)
def test_a_smooth_function_has_its_gradient(name):
    fn, x, expected = SMOOTH[name]
    value, gradient = local(mpiad.value_and_grad, fn)(x)
    assert value == fn(x)
    np.testing.assert_allclose(gradient, expected, rtol=1e-5, atol=1e-9)


@pytest.mark.parametrize(
    "name", ["softplus", "Python's", "two wheres", "cube of a root", "all distances"]
)
def test_the_other_modes_agree(name):
    fn, x, expected = SMOOTH[name]
    np.testing.assert_allclose(local(mpiad.jvp, fn, (x,), (W,))[1], W @ expected, rtol=1e-6)
    np.testing.assert_allclose(
        local(mpiad.vjp, fn, x)[1](2.0)[0], 2 * np.array(expected), rtol=1e-6, atol=1e-9
    )
    replayed = local(mpiad.grad, fn, jit=True)
    for _ in range(2):
        np.testing.assert_allclose(replayed(x), expected, rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("front_end", [np, jnp], ids=["recorded", "traced"])
def test_a_kink_at_a_zero_dividend_is_none_for_the_divisor(front_end, monkeypatch):
    def speeds(depth, momentum):
        return (
            W * (abs(momentum / depth) + front_end.maximum(momentum / depth, 0) + depth**2)
        ).sum()

    def is_smooth(depth, momentum):
        return (W * (abs(momentum / depth) - 2 * front_end.maximum(momentum / depth, 0))).sum()

    cares, spec = [], Evaluation.spec
    monkeypatch.setattr(Evaluation, "spec", lambda *args: cares.append(args[-1]) or spec(*args))
    monkeypatch.setattr("mpiad.execute.choosing.repays", lambda *_: True)
    depth, momentum = front_end.asarray(W), front_end.asarray([0.0, 0.0, 7.0, 0.0])
    np.testing.assert_allclose(
        local(mpiad.grad, speeds)(depth, momentum), 2 * W**2 - [0, 0, 4, 0], rtol=1e-6
    )
    assert len(cares) == 1, "the gradient was taken again"
    np.testing.assert_allclose(local(mpiad.grad, is_smooth, 1)(depth, momentum), -ONES, rtol=1e-3)


def test_a_replay_that_meets_a_kink_for_the_first_time():
    fn, x, expected = SMOOTH["softplus"]
    replayed = local(mpiad.grad, fn, jit=True)
    np.testing.assert_allclose(replayed(W), W / (1 + np.exp(-W)))
    np.testing.assert_allclose(replayed(x), expected)


def test_a_single_precision_objective_under_jit_with_doubles_enabled():
    with jax.enable_x64(True):
        value, gradient = jax.jit(local(mpiad.value_and_grad, lambda x: x @ x))(
            jnp.ones(2, np.float32)
        )
    assert (value, value.dtype, gradient.tolist()) == (2, np.float32, [2, 2])


@pytest.mark.parametrize("staged", [lambda f: f, jax.jit], ids=["plain", "jit"])
def test_a_shortcut_in_half_precision(staged):
    gradient = staged(
        local(mpiad.grad, lambda x: jnp.sum(jnp.where(jnp.any(x != 0), jnp.sin(x), 0)))
    )
    np.testing.assert_allclose(gradient(jnp.zeros(4, jnp.float16)), 1, rtol=0.01)


def patched(x, is_zero):
    safe = jnp.where(is_zero, 1, x)
    return jnp.sum(W.astype(x.dtype) * jnp.where(is_zero, 1, jnp.expm1(safe) / safe))


@pytest.mark.parametrize("staged", [lambda f: f, jax.jit], ids=["plain", "jit"])
@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_what_rounding_would_hide_in_half_precision(dtype, staged):
    for fn in (lambda x: patched(x, x == 0), lambda x: patched(x, jnp.all(x == 0))):
        gradient = staged(local(mpiad.grad, fn))(jnp.zeros(4, dtype))
        assert gradient.dtype == dtype
        np.testing.assert_allclose(np.asarray(gradient, float), W / 2, rtol=0.02)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_patched_formula_that_cancels(dtype):
    def fn(x, numerator):
        safe = jnp.where(x == 0, 1, x)
        return jnp.sum(W.astype(dtype) * jnp.where(x == 0, 1, numerator(safe) / safe))

    for numerator in (jnp.expm1, lambda x: jnp.exp(x) - 1):
        np.testing.assert_allclose(
            local(mpiad.grad, fn)(jnp.zeros(4, dtype), numerator), W / 2, rtol=0.05
        )


CANCELLING = {  # The formula, and its value and two derivatives at zero.
    "cos": (lambda xp, x: (1 - xp.cos(x)) / x, 0, 1 / 2, 0),
    "sin": (lambda xp, x: (x - xp.sin(x)) / x**2, 0, 1 / 6, 0),
    "root": (lambda xp, x: (xp.sqrt(1 + x * x) - 1) / x, 0, 1 / 2, 0),
    "log": (lambda xp, x: xp.log(1 + x * x) / x, 0, 1, 0),
    "exp": (lambda xp, x: (xp.exp(x) - 1 - x) / x**2, 1 / 2, 1 / 6, 1 / 12),
}


def patching(xp, formula, value):
    return lambda x: xp.sum(xp.where(x == 0, value, formula(xp, xp.where(x == 0, 1, x))))


@pytest.mark.parametrize("name", CANCELLING)
@pytest.mark.parametrize("xp", [np, jnp])
def test_a_formula_that_rounds_to_a_constant(xp, name):
    formula, value, slope, bend = CANCELLING[name]
    fn = patching(xp, formula, value)
    np.testing.assert_allclose(local(mpiad.grad, fn)(xp.zeros(300, np.float32)), slope, atol=0.02)
    with jax.enable_x64():
        x, along = xp.array([0, 1.3]), xp.array([1.0, 0])
        difference = (formula(np, 1.3 + 1e-6) - formula(np, 1.3 - 1e-6)) / 2e-6
        np.testing.assert_allclose(local(mpiad.grad, fn)(x), [slope, difference], atol=1e-5)
        assert local(mpiad.jvp, fn, (x,), (along,))[1] == pytest.approx(slope, abs=1e-5)
        np.testing.assert_allclose(local(mpiad.hvp, fn, (x,), (along,))[0], [bend, 0], atol=1e-4)


@pytest.mark.parametrize("xp", [np, jnp])
def test_a_formula_that_cancels_in_any_unit(xp):
    def fn(x, k, formula, value):
        return patching(xp, lambda xp, x: formula(xp, k * x) / k, value / k)(x)

    gradient, (cos, *_), (exp, *_) = local(mpiad.grad, fn), CANCELLING["cos"], CANCELLING["exp"]
    for k in (100, 0.05, 1e-4):
        np.testing.assert_allclose(
            gradient(xp.zeros(2000, np.float32), k, cos, 0), 1 / 2, atol=0.005
        )
    with jax.enable_x64():
        for k in (1e3, 1e-4, 1e-9):
            np.testing.assert_allclose(gradient(xp.zeros(300), k, cos, 0), 1 / 2, atol=1e-4)
        np.testing.assert_allclose(gradient(xp.zeros(300), 1e-3, exp, 1 / 2), 1 / 6, atol=2e-5)


def right_or_refused(compute, expected, tolerance):
    """Whether it gave a result, which must then be right."""
    try:
        found = np.asarray(compute())
    except (mpiad.Error, jax.errors.JaxRuntimeError) as error:
        assert "too few digits" in str(error)  # noqa: PT017, RUF100
        return False
    np.testing.assert_allclose(found, expected, rtol=tolerance)
    return True


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 6e-4), (np.float32, 0.1)])
@pytest.mark.parametrize(
    ("xp", "formula", "value"),
    [
        (np, CANCELLING["cos"][0], 0),
        (np, CANCELLING["sin"][0], 0),
        (np, CANCELLING["log"][0], 0),
        (np, lambda xp, x: (xp.cosh(x) - xp.cos(x)) / x, 0),
        (np, lambda xp, x: x / (xp.exp(x) - 1), 1),
        (np, lambda xp, x: xp.expm1(x) / x, 1),
        (np, lambda xp, x: ((1 + x) ** 5 - 1) / x, 5),
        (jnp, CANCELLING["cos"][0], 0),
    ],
)
def test_a_formula_that_cancels_beside_a_bend_is_right_or_refused(
    xp, formula, value, dtype, tolerance
):
    def fn(x, k):
        return patching(xp, lambda xp, x: formula(xp, k * x) / k, value / k)(x) + xp.tanh(x).sum()

    with mpmath.workdps(100):
        step = mpmath.mpf("1e-20")
        expected = 1 + float((formula(mpmath, step) - value) / step)
    with jax.enable_x64(dtype is np.float64), np.errstate(all="ignore"):
        gradient = partial(local(mpiad.grad, fn), xp.zeros(100, dtype))
        has_result = [
            right_or_refused(partial(gradient, xp.asarray(k, dtype)), expected, tolerance)
            for k in (10, 1, 0.1, 1e-2, 1e-3, 1e-4, 1e-6)
        ]
    assert has_result[:2] == [True, True]


def test_a_formula_that_cancels_in_a_loop_under_jit_is_right_or_refused():
    def fn(x, k):
        def step(state):
            term = patching(jnp, lambda xp, x: (1 - xp.cos(k * x)) / (k * k * x), 0)(x)
            return state[0] + 1, state[1] + term + jnp.sin(x).sum()

        return jax.lax.while_loop(lambda state: state[0] < 2, step, (0, 0.0))[1]

    gradient = partial(jax.jit(local(mpiad.grad, fn)), jnp.zeros(4))
    assert [right_or_refused(partial(gradient, k), 3, 0.02) for k in (1.0, 1e-3)] == [True, False]


def test_a_formula_that_cancels_in_many_entries_is_not_refused():
    for name in ("cos", "exp"):
        formula, value, slope, _ = CANCELLING[name]
        gradient = local(mpiad.grad, patching(np, formula, value))(np.zeros(50_000))
        np.testing.assert_allclose(gradient, slope, rtol=1e-5)


def test_a_patch_with_another_value_is_a_jump():
    fn = patching(np, CANCELLING["cos"][0], 3)
    assert not local(mpiad.grad, fn)(np.zeros(4)).any()


@pytest.mark.parametrize("xp", [np, jnp])
def test_a_formula_that_has_no_digits_before_the_rest_bends_is_refused(xp):
    fn = patching(xp, lambda xp, x: (1 - xp.cos(1e-5 * x)) / (1e-10 * x) + xp.sin(x), 0)
    with jax.enable_x64(), pytest.raises(mpiad.Error, match="too few digits"):
        local(mpiad.grad, fn)(xp.zeros(4))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_kinks_and_saturation_are_no_rounding(dtype):
    a, y = (
        np.random.default_rng(0).normal(size=shape).astype(dtype) for shape in ((3000, 200), 3000)
    )
    for loss, expected in (
        (lambda r: abs(r - y), -np.sign(y)),
        (lambda r: (np.tanh(30 * r) - y) ** 2, -60 * y),
    ):
        gradient = local(mpiad.grad, lambda x, loss: np.sum(loss(a @ np.where(x != 0, x, 0) / 20)))
        expected = expected @ a / 20
        np.testing.assert_allclose(
            gradient(np.zeros(200, dtype), loss), expected, atol=0.03 * abs(expected).max()
        )
    assert (
        local(mpiad.grad, lambda x: np.sum(abs(np.where(x != 0, x, 0) - 0.001)))(np.zeros(1, dtype))
        == -1
    )


@pytest.mark.parametrize("kink", [1e-3, 1e-4, 1e-5, 1e-6])
def test_a_kink_beside_a_tolerance(kink):
    def fn(x, scales):
        beside = np.maximum(x - kink, 0) + np.minimum(x + kink, 0)
        return np.sum(np.where(abs(scales * x) < 1e-8, 0, np.sin(x)) + beside)

    np.testing.assert_allclose(local(mpiad.grad, fn)(np.zeros(100), 1), 1, rtol=1e-5)
    if kink > 1e-5:  # Some entries take far longer to leave it.
        scales = np.where(np.arange(100) % 10 == 3, 0.01, 1)
        np.testing.assert_allclose(local(mpiad.grad, fn)(np.zeros(100), scales), 1, rtol=1e-5)


@pytest.mark.parametrize("staged", [lambda f: f, jax.jit])
def test_a_guard_beside_a_value_that_is_held_fixed(staged):
    def clipped(x):
        norm = jnp.sqrt(x @ x)
        return W.astype(np.float32) @ jnp.where(norm > 100, x / norm, x * jax.lax.stop_gradient(x))

    def skipping(x):
        return jnp.where(jnp.any(x != 0), jnp.sum(x), 0) + x @ jax.lax.stop_gradient(x + 1)

    x = jnp.ones(4)
    np.testing.assert_allclose(staged(local(mpiad.grad, clipped))(x), W)
    assert local(mpiad.jvp, clipped, (x,), (x,))[1] == W.sum()
    with pytest.raises(Exception, match="skip work at zeros"):
        jax.block_until_ready(local(mpiad.grad, skipping)(0 * x))


@pytest.mark.parametrize("staged", [lambda f: f, jax.jit])
def test_a_guard_beside_a_value_that_is_held_fixed_in_a_loop(staged):
    def decayed(x):
        def step(state):
            time, u = state
            dt = jax.lax.stop_gradient(0.3 / jnp.max(u))
            return time + dt, jnp.where(u @ u > 100, u / (u @ u), u - dt * u)

        return jax.lax.while_loop(lambda state: state[0] < 0.3, step, (0.0, x))[1].sum()

    # The largest entry falls by 0.3 in each of two steps.
    found = staged(local(mpiad.grad, decayed))(jnp.array([2.0, 1.0]))
    np.testing.assert_allclose(found, 1.4 / 2, rtol=1e-5)


@pytest.mark.parametrize("start", [lambda x: jnp.full(2, 2.0), lambda x: jax.lax.stop_gradient(x)])
def test_a_value_that_is_held_fixed_does_not_excuse_a_warm_start(start):
    def fn(x):
        u = jax.lax.while_loop(lambda u: abs(u - x).max() > 1e-6, lambda u: (u + x) / 2, start(x))
        return u.sum() + x @ jax.lax.stop_gradient(x)

    with pytest.raises(mpiad.Error, match="after a warm start"):
        local(mpiad.grad, fn)(jnp.full(2, 2.0))


def test_the_names_in_an_unrelated_module_make_no_index(tmp_path):
    (path := tmp_path / "other.py").write_text("def pick(model, x):\n    return x[model.summit]\n")
    pick, model = runpy.run_path(str(path))["pick"], SimpleNamespace(summit=0)

    def fn(x, use):
        model.summit = np.argmax(x)
        high = use(model, x)
        model.summit = np.argmin(x)
        return high + use(model, x) + np.sum(abs(x))

    with pytest.raises(mpiad.Error, match="tied"):
        local(mpiad.grad, fn)(ZEROS, pick)
    np.testing.assert_allclose(abs(local(mpiad.grad, fn)(ZEROS, use)), 1)


def use(model, x):
    return 0.0


@pytest.mark.ranks(2)
@pytest.mark.parametrize("xp", [np, jnp])
def test_a_formula_that_rounds_to_a_constant_on_one_rank(xp):
    def fn(x):
        return xp.sum(
            xp.where(x > 0, (1 - xp.cos(x)) / xp.where(x > 0, x, 1), xp.where(x < 0, x / 2, 0))
        )

    with jax.enable_x64():
        gradient = mpiad.grad(fn, objective="sum", replicated=())(xp.full(4, -1.0 * rank))
    np.testing.assert_allclose(gradient, 1 / 2, rtol=1e-5)


def test_a_formula_that_rounds_to_a_constant_under_jit():
    gradient = jax.jit(local(mpiad.grad, patching(jnp, CANCELLING["cos"][0], 0)))(jnp.zeros(4))
    np.testing.assert_allclose(gradient, 1 / 2, atol=0.01)


@pytest.mark.parametrize("xp", [np, jnp])
def test_a_kink_or_a_bend_beside_a_patch_is_no_rounding(xp):
    for beside in (
        lambda x: xp.maximum(x - 1e-6, 0) + xp.minimum(x + 1e-6, 0),
        lambda x: x**3 / (x * x + 1e-11),
    ):
        with jax.enable_x64():
            fn = patching(xp, lambda xp, x, beside=beside: xp.sin(x) ** 2 / x + beside(x), 0)
            np.testing.assert_allclose(local(mpiad.grad, fn)(xp.zeros(300)), 1, rtol=1e-5)


def test_a_recorded_formula_that_cancels_in_half_precision_is_refused():
    def fn(x):
        is_zero = ~((x > 0) | (x < 0))
        safe = np.where(is_zero, 1, x)
        return W @ np.where(is_zero, 1, (np.exp(safe) - 1) / safe)

    with pytest.raises(mpiad.Error, match="Compute in float32"):
        local(mpiad.grad, fn)(ZEROS.astype(np.float16))


def test_the_other_modes_in_half_precision():
    x, along = jnp.zeros(4, jnp.bfloat16), jnp.ones(4, jnp.bfloat16)
    slope = local(mpiad.jvp, lambda x: patched(x, jnp.all(x == 0)), (x,), (along,))[1]
    (product,) = local(
        mpiad.hvp,
        lambda x: jnp.sum(jnp.maximum(x, 0) ** 2 + jnp.minimum(x, 0) ** 2),
        (x,),
        (along,),
    )
    assert slope.dtype == product.dtype == x.dtype
    np.testing.assert_allclose(
        np.asarray([slope, *product], float), [W.sum() / 2, 2, 2, 2, 2], rtol=0.02
    )
    with pytest.raises(mpiad.Error, match="Take the shortcut out"):
        local(mpiad.grad, lambda x: jnp.sum(jnp.where(abs(x) < 9e-5, 0, jnp.sin(x))))(
            x.astype(jnp.float16)
        )


def test_random_numbers_stay_those_of_half_precision():
    def noise():
        return jax.random.normal(jax.random.key(0), (500,), jnp.bfloat16)

    gradient = local(mpiad.grad, lambda x: jnp.where(jnp.any(x != 0), x @ noise(), 0))(
        jnp.ones(500, jnp.bfloat16)
    )
    np.testing.assert_array_equal(gradient, noise())


@jax.custom_vjp
def squashed(x):
    return jnp.tanh(x)


squashed.defvjp(lambda x: (jnp.tanh(x), x), lambda x, bar: (bar / jnp.cosh(x) ** 2,))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("staged", [lambda f: f, jax.jit], ids=["plain", "jit"])
@pytest.mark.parametrize(("is_guarded", "width"), [(False, 128), (True, 4), (True, 128)])
def test_a_network_in_half_precision(is_guarded, width, staged):
    def loss(weights, batch):
        def layer(h, w):
            return jax.nn.relu(jnp.maximum(h @ w, 0) @ w.T) / 2 + squashed(h), None

        h, _ = jax.lax.scan(jax.checkpoint(layer), batch, weights)
        errors = jax.nn.softplus(h[:, np.array([0, 2, 2])]) * jax.random.bernoulli(
            jax.random.key(0), 0.9, (width, 3)
        )
        count, total = jnp.sum(errors > 0, dtype=h.dtype), reduced(jnp.sum(errors))
        return jnp.where(count > 0, total / width, 0) if is_guarded else total / width

    weights = jnp.asarray(
        np.random.default_rng(0).normal(size=(2, width, width)) / width**0.5, jnp.bfloat16
    )
    weights, batch = weights.at[0, :, 1].set(0), jnp.asarray(random(width, width) - 1, jnp.bfloat16)
    reduced = lambda x: x  # noqa: E731, RUF100
    expected = comm.allreduce(
        np.asarray(jax.grad(loss)(weights.astype(np.float32), batch.astype(np.float32)))
    )
    reduced = lambda x: mpiad.ops.allreduce(x, MPI.SUM)  # noqa: E731, RUF100
    gradient = staged(mpiad.grad(loss, objective="mean", replicated=0))(weights, batch)
    assert np.linalg.norm(np.asarray(gradient, float) - expected) < 0.03 * np.linalg.norm(expected)


@pytest.mark.parametrize("fn", [named_mask, lambda x: W @ np.where(abs(x) < 1e-4, 0, np.sin(x))])
def test_a_mask_that_holds_on_no_side_is_refused_in_half_precision(fn):
    with pytest.raises(mpiad.Error, match="only at these very arguments"):
        local(mpiad.grad, fn)(ZEROS.astype(np.float16))


def test_single_precision():
    fn, x, expected = SMOOTH["softplus"]
    gradient = local(mpiad.grad, fn)(x.astype(np.float32))
    assert gradient.dtype == np.float32
    np.testing.assert_allclose(gradient, expected, rtol=1e-5)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("start", [0, 1])
@pytest.mark.parametrize(
    ("xp", "dtype", "staged"),
    [(np, np.float16, lambda f: f), (jnp, jnp.float16, lambda f: f), (jnp, jnp.bfloat16, jax.jit)],
    ids=["recorded", "traced", "jit"],
)
def test_kinks_in_half_precision(xp, dtype, staged, start):
    def fn(x):
        u = x - start
        return xp.sum(
            xp.where(u > 0, u, 0)
            + xp.where(u < 0, u, 0)
            + xp.maximum(u, 0)
            + xp.log1p(xp.exp(-abs(u)))
        )

    x = xp.asarray(start + (u := W * [1, rank, rank, 0]), dtype)
    gradient = staged(mpiad.grad(fn, objective="sum", replicated=()))(x)
    assert gradient.dtype == dtype
    np.testing.assert_allclose(np.asarray(gradient, float), 1 + 1 / (1 + np.exp(-u)), rtol=0.02)


@pytest.mark.parametrize(
    ("fn", "x", "expected"),
    [
        (lambda x: np.linalg.norm(x - 1) ** 2, ONES, 2 * W),
        (lambda x: np.sum(abs(np.fft.fft(x)) ** 2), ONES, 8 * W),
        (lambda x: np.std(x) ** 2, ONES, (W - W.mean()) / 2),
        (lambda x: np.sum(np.maximum(x, 0) ** 2 + np.minimum(x, 0) ** 2), ZEROS, 2 * W),
    ],
)
def test_a_hessian_at_an_optimum(fn, x, expected):
    np.testing.assert_allclose(local(mpiad.hvp, fn, (x,), (W,))[0], expected, rtol=1e-5)


def test_a_true_kink_has_the_slope_of_one_side():
    assert local(mpiad.grad, lambda x: abs(x) + max(x, 0) + min(x, 0))(0.0) in (0, 2)
    assert sorted(local(mpiad.grad, lambda x: 3 * np.max(x) + np.min(x))(ONES)) == [0, 0, 1, 3]
    assert np.linalg.norm(local(mpiad.grad, np.linalg.norm)(ZEROS)) == pytest.approx(1)


def test_a_jump_has_the_slope_of_the_branch_that_ran():
    np.testing.assert_allclose(local(mpiad.grad, lambda x: W @ (x + np.sign(x)))(ZEROS), W)
    np.testing.assert_allclose(
        local(mpiad.grad, lambda x: W @ (x % 1 + np.maximum(x, 1) + np.minimum(x, 1)))(ONES), 2 * W
    )


def test_an_infinite_slope_stays_infinite_or_is_an_error():
    assert np.isposinf(local(mpiad.grad, np.sqrt)(0.0))
    with pytest.raises(mpiad.Error, match="no derivative here"):
        local(mpiad.grad, lambda x: 2 * np.sqrt(x) - np.sqrt(x))(0.0)


def skipping(test):
    def fn(x):
        if test(x):
            return np.sum(W)
        return W @ np.exp(x)

    return fn


@dataclass
class Parameters:
    a: float
    b: float


def all_but_zeros(x):
    y = W.copy()
    y[x != 0] += x[x != 0]
    return np.sum(y)


def mask_that_also_indexes(x):
    is_zero = x == 0
    safe = np.where(is_zero, 1, x)
    y = np.expm1(safe) / safe
    y[is_zero] = np.exp(0 * x[is_zero])
    return W @ y


def by_sign(x):
    y = np.zeros(4)
    y[x > 0] = x[x > 0]
    y[x < 0] = x[x < 0]
    return W @ y


def written_by_a_ufunc(x):
    y = np.zeros(4)
    if x[0] != 0:
        np.sum([x, x], axis=0, out=y)
    return W @ y


def written_by_another_name(x):
    y = np.zeros(4)
    target = y if x[0] != 0 else 0 * W
    target += x
    print(target)
    return W @ y


def hottest(u):
    return int(np.argmax(u))


def by_a_helper(x):
    hot = hottest(x[:2])
    cold = 0 + np.argmin(x[:2])
    return np.take(x, hot) + x[cold]


def entry_at(u, place):
    return u[place]


def extremes(u):
    return np.sum(u), np.argmax(u), np.argmin(u)


def by_arguments(x):
    _, hot, cold = extremes(x[:2])
    return entry_at(x, hot) + entry_at(x, place=cold)


@dataclass
class Span:
    start: int
    stop: int


def note(places, u):
    places.append(np.argmax(u))
    places.append(np.argmin(u))


def by_an_object_and_a_message(x):
    note(found := [], x[:2])
    span = Span(*MPI.COMM_SELF.sendrecv(found, 0))
    return x[span.start] + x[span.stop]


def by_branches(x):
    total = x[0] if np.argmax(x[:2]) == 0 else x[1]
    if np.argmin(x[:2]) == 0:
        return total + x[0]
    return total + x[1]


def by_notes(x):
    notes = {"found": []}
    notes["found"].append(x[np.argmax(x[:2])])
    notes["found"].append(x[np.argmin(x[:2])])
    return np.sum(notes["found"])


def by_a_view(x):
    view = (y := np.zeros(2))[:1]
    view += x[np.argmax(x[:2])]
    view += x[np.argmin(x[:2])]
    return y[0]


def by_rolling(x):
    both = np.roll(x, -np.argmax(x[:2])) + np.roll(x, -np.argmin(x[:2]))
    return both[0]


def by_masks(x):
    return np.sum(x * (np.arange(4) == x[:2].argmax())) + np.sum(
        x * (np.arange(4) == x[:2].argmin())
    )


def by_selecting(x):
    return np.where(x[:2].argmax(), x[1], x[0]) + np.where(x[:2].argmin() == 1, x[1], x[0])


def left_by_an_exception(x):
    try:
        if x[0] == 0:
            raise StopIteration
        return W @ x
    except StopIteration:
        return 0 * x[0]


SHORTCUTS = {
    "an exception": left_by_an_exception,
    "out=": written_by_a_ufunc,
    "another name": written_by_another_name,
    "==": skipping(lambda x: x[0] == 0),
    "not": skipping(lambda x: not x[0]),
    "bool": skipping(lambda x: not bool(x[0])),
    "any": skipping(lambda x: not x.any()),
    "Python's any": skipping(lambda x: not any(x)),
    "all equal": skipping(lambda x: np.all(x == 0)),
    "count": skipping(lambda x: np.count_nonzero(x) == 0),
    "as booleans": skipping(lambda x: not x.astype(bool).any()),
    "logical": skipping(lambda x: np.logical_not(x).all()),
    "norm": skipping(lambda x: not np.linalg.norm(x) > 0),
    "squares": skipping(lambda x: x @ x <= 0),
    "tolerance": skipping(lambda x: abs(x[0]) < 1e-12),
    "tolerance of an array": skipping(lambda x: np.all(abs(x) < 1e-7)),
    "array_equal": skipping(lambda x: np.array_equal(x, ZEROS)),
    "allclose": skipping(lambda x: np.allclose(x + 1, ONES)),
    "math.isclose": skipping(lambda x: math.isclose(x[0] + 1, 1)),
    "lists": skipping(lambda x: list(x) == [0, 0, 0, 0]),
    "dataclasses": skipping(lambda x: Parameters(x[0], x[1] + 1) == Parameters(0.0, 1.0)),
    "sign": skipping(lambda x: np.sign(x[0]) == 0),
    "complex": skipping(lambda x: x[0] * 1j == 0),
    "nonzero": lambda x: np.sum(x[np.nonzero(x)]),
    "unique": lambda x: W @ np.exp((found := np.unique(x, return_inverse=True))[0])[found[1]],
    "trim_zeros": lambda x: np.sum(np.trim_zeros(x + np.array([0, 1, 1, 0]))),
    "indexing": all_but_zeros,
    "a mask that also indexes": mask_that_also_indexes,
    "both signs": by_sign,
    "argmax and argmin": lambda x: x[np.argmax(x[:2])] + x[x[:2].argmin()],
    "argmax in a helper": by_a_helper,
    "argmax as an argument": by_arguments,
    "argmax in an object": by_an_object_and_a_message,
    "argmax in a branch": by_branches,
    "argmax for a note that is used": by_notes,
    "argmax for a view": by_a_view,
    "argmax for a roll": by_rolling,
    "argmax as a mask": by_masks,
    "argmax for where": by_selecting,
    "argmax by rows": lambda x: np.sum(
        x[(rows := x.reshape(2, 2)).argmax(1)] + x[np.argmin(rows.T, axis=0)]
    ),
    "argsort both ways": lambda x: np.sum(x[np.argsort(x)[:2]] + x[np.argsort(-x)[:2]]),
    "argmax and max": lambda x: x[::-1][np.argmax(x[::-1])] - np.max(x),
    "the size of a set": skipping(lambda x: len(set(x)) == 1),
    "sorted both ways": lambda x: sorted(x[:2])[0] + sorted(x[:2], reverse=True)[0],
    "extremes by a key": lambda x: x[max((0, 1), key=lambda i: x[i])] + min(zip(x[:2], "ab"))[0],
    "both signs of numbers": lambda x: relu(x[0]) - relu(-2 * x[0]) / 2,
}


@pytest.mark.parametrize("name", SHORTCUTS)
def test_a_path_that_holds_on_no_side_is_refused(name):
    with pytest.raises(mpiad.Error, match=r"rank 0, test_ties.py:\d+\n.*\nThis test"):
        local(mpiad.grad, SHORTCUTS[name])(ZEROS)


def stable_logistic(x):
    score = np.array([[1.0, -1], [-2, 1]]) @ x
    z, is_positive = np.exp(-abs(score)), score >= 0
    y = z / (1 + z)
    y[is_positive] = 1 / (1 + z[is_positive])
    return W[:2] @ y


def test_a_branch_and_a_kink_that_cannot_take_one_side_are_refused():
    with pytest.raises(
        mpiad.Error, match=r"score >= 0\nThis test is tied, and the function also has a kink"
    ):
        local(mpiad.grad, lambda x: stable_logistic(x) + stable_logistic(x[::-1] * [2, 1]))(
            np.zeros(2)
        )


def test_a_count_of_ties_leaves_a_kink_alone():
    def penalised(x):
        return W @ x + np.sum(abs(x)), np.mean(np.diff(x) > 0) + np.mean(
            x.reshape(2, 2).argmax(1) == 0
        )

    gradient, _ = local(mpiad.grad, penalised, has_aux=True)(ZEROS)
    np.testing.assert_allclose(abs(gradient - W), 1)


def test_a_choice_is_followed_into_another_file(tmp_path, monkeypatch):
    (tmp_path / "peaks.py").write_text("def of(u):\n    return u.argmax()\n")
    monkeypatch.syspath_prepend(tmp_path)
    peaks = __import__("peaks")
    with pytest.raises(mpiad.Error, match=r"peaks.py:2\n.*\nThis test is tied"):
        local(mpiad.grad, lambda x: x[peaks.of(x[:2])] + x[peaks.of(-x[:2])])(ZEROS)


def count_right(labels, guesses):
    hits = 0
    for label, guess in zip(labels, guesses):
        if label == guess:
            hits += 1
    return 100 * hits / len(labels)


def test_accuracies_and_the_places_of_peaks_are_no_indices():
    diary, spacing = [], 0.25

    def watched(x):
        summed, top, bottom = extremes_to_show(x)
        print(f"peak at {top}", bottom)
        diary.append({"peak": top * spacing, "trough": MPI.COMM_SELF.allreduce(bottom)})
        guessed = x.reshape(2, 2).argmax(1)
        scores = count_right([0, 1], guessed), np.sqrt(np.mean(guessed == [0, 1]))
        return W @ x + np.sum(abs(x)) + np.sin(summed) ** 2, (scores, top)

    gradient, _ = local(mpiad.grad, watched, has_aux=True)(ZEROS)
    np.testing.assert_allclose(abs(gradient - W), 1)


def test_what_a_choice_picks_may_be_kept_as_a_note():
    diary, names = [], "abcd"

    def watched(x):
        for order in (x, x[::-1], np.roll(x, 1)):
            peak, confusion = np.argmax(order), np.zeros((2, 2), int)
            guessed = order.reshape(2, 2).argmax(1)
            for label, guess in enumerate(guessed):
                confusion[label, guess] += 1
            diary.append(
                (W[peak], float(order[peak]), f"at {names[peak]}", confusion, np.bincount(guessed))
            )
        return W @ x + np.sum(abs(x))

    np.testing.assert_allclose(abs(local(mpiad.grad, watched)(ZEROS) - W), 1)


def extremes_to_show(u):
    return np.sum(u), int(np.argmax(u)), np.argmin(u)


def test_the_fixes_that_the_error_names_work():
    x = 0.01 * W
    np.testing.assert_allclose(local(mpiad.grad, SHORTCUTS["any"])(x), W * np.exp(x))

    def series_near_zero(x):
        return 1 + x / 2 if abs(mpiad.constant(x)) < 1e-8 else math.expm1(x) / x

    assert local(mpiad.grad, series_near_zero)(0.0) == 0.5


def reporting(x):
    assert np.allclose(x, 0), "it starts at rest"
    if not np.array_equal(x, x[::-1]):
        raise ValueError("not symmetric")
    count = np.count_nonzero(x)
    if count == 0 or np.linalg.norm(x) == 0:
        print(f"{count} cells, {np.sum(x != 0)}")
    return W @ x


def with_statistics(x):
    peak, zeros = 0.0, 0
    for entry in x:
        if abs(entry) > peak:
            peak = abs(entry)
        if entry == 0:
            zeros += 1
    digits = np.log10(peak) if peak > 0 else -16
    print(digits, zeros)
    return W @ x


def with_fixed_zeros(x):
    padded = np.pad(x + 1, 1)
    return W @ padded[padded != 0]


def with_the_places_of_extremes(x):
    places = [int(np.argmax(x)), int(np.argmin(x))]
    print(np.unravel_index(x.argmax(), (2, 2)), np.unravel_index(x.argmin(), (2, 2)))
    return W @ x + 0 * len(places)


def limited(x):
    total = W @ x
    for i in (1, 2):
        a, b = x[i] - x[i - 1], x[i + 1] - x[i]
        total += 0 if a * b <= 0 else min(a, b, key=abs) ** 2
    return total


def with_a_stable_step(x):
    dt, speed = 1.0, abs(x).max()
    if speed > 1e-12:
        dt = min(dt, 0.5 / speed)
    return dt * W @ x


@pytest.mark.parametrize(
    "fn",
    [
        with_a_stable_step,
        reporting,
        with_statistics,
        with_fixed_zeros,
        limited,
        with_the_places_of_extremes,
        lambda x: np.sum((W * x)[np.argsort(x)]),
        lambda x: sum(w * u for u, w in sorted(zip(x, W))),
        lambda x: W @ x + x[np.argmax(abs(x))] ** 2,
        lambda x: W @ x + sum(relu(u) ** 2 for u in np.diff(x)),
        lambda x: W @ x + np.sum(x[x > 1e-8]),
        lambda x: W @ x + np.sum(x[x == x.max()] ** 2),
        lambda x: W @ x if x[0] < 1 and abs(x[1]) < 0.01 else 0,
    ],
)
def test_a_tie_that_does_no_harm_is_not_refused(fn):
    np.testing.assert_allclose(local(mpiad.grad, fn)(ZEROS), W, atol=1e-12)


@pytest.mark.ranks(3)
def test_ties_across_ranks():
    def upwind(u):
        jump = comm.sendrecv(u[-1:], right, source=left) - u[:1]
        flux = np.maximum(jump, 0) + np.where(jump < 0, jump, 0)
        return comm.allreduce((rank + 1) * flux[0])

    np.testing.assert_allclose(mpiad.grad(upwind)(np.ones(2)), [-rank - 1, right + 1])

    def extremes(u):
        largest = comm.allreduce(u[0], MPI.MAX)
        return largest + sorted(comm.allgather(u[1]))[1] * 0 + comm.allreduce(u[0], MPI.MIN)

    assert sorted(comm.allgather(mpiad.grad(extremes)(np.ones(2))[0])) == [0, 1, 1]


@pytest.mark.ranks(3)
def test_one_rank_s_shortcut_is_an_error_on_all():
    def fn(x):
        received = comm.sendrecv(x, right, source=left)
        if received[0] != 0:  # <-
            x = x * received
        return comm.allreduce(np.sum(x))

    with pytest.raises(mpiad.Error, match=f"rank 2, {line_of(fn)}"):
        mpiad.grad(fn)(random(2) * (rank != 1))


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (lambda x: W @ (jnp.maximum(x, 0) + jnp.log1p(jnp.exp(-abs(x)))), W / 2),
        (lambda x: W @ jnp.where(x != 0, jnp.sin(x), 0), W),
        (
            lambda x: (
                W @ (x * jnp.where(x != 0, 1.0, 0.0) + x * (1.0 - (x == 0)) + x * jnp.sign(x) ** 2)
            ),
            3 * W,
        ),
        (lambda x: jax.lax.cond(x[0] == 0, lambda: 0.0, lambda: 3 * x[0]), [3, 0, 0, 0]),
        (lambda x: W**-8 @ jnp.sqrt(x) ** 2, W**-8),
        (lambda x: x[jnp.argmax(x[:2])] + x[jnp.argmin(x[:2])], [1, 1, 0, 0]),
        (lambda x: jnp.sum(x[jnp.argsort(x)[:2]] + x[jnp.argsort(-x)[:2]]), ONES),
        (lambda x: jnp.sum(jax.lax.top_k(x, 2)[0] - jax.lax.top_k(-x, 2)[0]), ONES),
        (
            lambda x: (
                x[:2] @ (jax.nn.one_hot(x[:2].argmax(), 2) + jax.nn.one_hot(x[:2].argmin(), 2))
            ),
            [1, 1, 0, 0],
        ),
        (lambda x: x[jnp.argmax(x)], [1, 0, 0, 0]),
        (lambda x: W @ jnp.maximum(x, 0), W / 2),  # A true kink, where JAX's choice stands.
    ],
)
def test_a_traced_function(fn, expected):
    np.testing.assert_allclose(local(mpiad.grad, fn)(jnp.zeros(4)), expected, rtol=1e-4)


@pytest.mark.ranks(3)
def test_under_jit_a_kink_on_one_rank_is_settled_on_all():
    printed = []

    def fn(x):
        jax.debug.callback(printed.append, x) if rank == 1 else None
        y = mpiad.ops.sendrecv(x, x, left, right)
        return W @ (jnp.where(y != 0, jnp.sin(y), 0) + jnp.sqrt(y) ** 2 if rank == 0 else 2 * y)

    gradient = jax.jit(mpiad.value_and_grad(fn, objective="sum", replicated=()))
    value, found = gradient(jnp.zeros(4))
    assert value == 0
    np.testing.assert_allclose(found, 2 * W, rtol=1e-4)
    np.testing.assert_allclose(
        gradient(jnp.ones(4))[1], W * (1 + np.cos(1) if right == 0 else 2), rtol=1e-5
    )
    jax.effects_barrier()
    assert len(printed) == 2 * (rank == 1)


@pytest.mark.parametrize(
    "is_zero",
    [lambda x: ~jnp.any(x != 0), lambda x: jnp.linalg.norm(x) == 0, lambda x: abs(x) < 1e-2**4],
)
def test_a_traced_shortcut_is_refused(is_zero):
    def fn(x):
        return W @ jnp.where(is_zero(x), 0.0, jnp.sin(x))  # <-

    gradient = local(mpiad.grad, fn)
    np.testing.assert_allclose(gradient(jnp.ones(4)), W * np.cos(1), rtol=1e-5)
    with pytest.raises(mpiad.Error, match=f"{line_of(fn)}(?s:.*)Take the shortcut out"):
        gradient(jnp.zeros(4))


@pytest.mark.parametrize("staged", [lambda f: f, jax.jit])
def test_a_true_kink_gives_no_mixture_of_a_side_and_a_convention(staged):
    shares = staged(local(mpiad.grad, jnp.max))(jnp.zeros(5))
    assert shares.sum() == pytest.approx(1)
    assert shares.min() >= 0
    assert staged(local(mpiad.grad, lambda x: x[jnp.argmax(x)]))(jnp.zeros(9)).sum() == 1

    def bent(x):
        return jnp.sum(jnp.where(x > 0, 2 * x, 0) + jnp.where(x < 0, 3 * x, 0))

    np.testing.assert_allclose(staged(local(mpiad.grad, bent))(jnp.zeros(2)), 2)


@pytest.mark.parametrize("bends", [(1.0, 0.8), (1.0, 0.25), (1.0, 2.0), (-20.0, 0.0)])
def test_kinks_within_the_resolution_give_the_slope_of_a_point_among_them(bends):
    def fn(x):
        kinks = np.maximum(x, 0) + np.minimum(x, 0)
        beside = bends[0] * np.maximum(x - 5e-5, 0) + bends[1] * np.maximum(x - 1.4e-5, 0)
        return np.sum(20 * kinks + beside)

    np.testing.assert_allclose(local(mpiad.grad, fn)(np.zeros(1, np.float32)), 20, rtol=1e-5)


def through(xp, u):
    """The identity, as two kinks that cancel."""
    return xp.where(u > 0, u, 0) + xp.minimum(u, 0)


BEYOND_A_TIE = {  # Each has the slope 1 at zero, and another one beyond the distance `c`.
    "dead zone": lambda xp, u, c: through(xp, u) + xp.maximum(abs(u) - c, 0) * xp.sign(u),
    "one kink": lambda xp, u, c: through(xp, u) + 3 * xp.maximum(abs(u), c),
    "bend": lambda xp, u, c: through(xp, u) + 2 * (u - c * xp.tanh(u / c)),
}


@pytest.mark.parametrize("name", BEYOND_A_TIE)
@pytest.mark.parametrize(
    ("xp", "staged"),
    [(np, lambda f: f), (jnp, lambda f: f), (jnp, jax.jit)],
    ids=["recorded", "traced", "jit"],
)
def test_a_kink_or_a_bend_close_to_a_tie_is_not_crossed(name, xp, staged):
    def fn(x, start, c):
        return 1e4 + xp.sum(BEYOND_A_TIE[name](xp, x - start, c))

    gradient = staged(local(mpiad.grad, fn))
    with jax.enable_x64():
        for start, c in ((0.0, 1e-11), (0.0, 1e-30), (1.0, 1e-10)):
            found = gradient(xp.full(3, start), xp.asarray(start), xp.asarray(c))
            np.testing.assert_allclose(found, 1, rtol=1e-4, err_msg=f"{start=}, {c=}")
    if xp is np:
        zero, c = np.float32(0), np.float32(1e-6)
        np.testing.assert_allclose(gradient(np.zeros(3, np.float32), zero, c), 1, rtol=1e-4)


def test_a_kink_close_to_a_tied_flag_is_not_crossed():
    gradient = local(mpiad.grad, lambda x: through(jnp, x) + jnp.maximum(x - 1e-6, 0))
    assert gradient(jnp.zeros(())) == pytest.approx(1)


@pytest.mark.parametrize(
    ("xp", "staged"),
    [(np, lambda f: f), (jnp, lambda f: f), (jnp, jax.jit)],
    ids=["recorded", "traced", "jit"],
)
def test_a_point_that_is_too_close_does_not_count(xp, staged):
    def absorbed(x):
        return xp.sum(through(xp, xp.exp(x) - 1))

    def underflowing(x):
        safe = xp.where(x == 0, 1, x) / 64
        return xp.sum(xp.where(x == 0, 0, 64 * (safe * safe * safe) / (safe * safe)))

    for fn in (absorbed, underflowing):
        found = staged(local(mpiad.grad, fn))(xp.zeros(3, np.float32))
        np.testing.assert_allclose(found, 1, rtol=1e-3)
