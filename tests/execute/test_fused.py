"""Elementwise work that runs as one native loop."""

import itertools

import numpy as np
import pytest
from support import assert_gradient, random, score, weighted

import mpiad
from mpiad.execute.interpreter import Code, elementwise, fused, moves, parts, slopes, sweeps
from mpiad.execute.interpreter.fused import assembly, formulas
from mpiad.transform import Care

pytestmark = [pytest.mark.tiers, pytest.mark.sanitized, pytest.mark.usefixtures("all_fused")]

# Rows that are narrow, short, a tile by themselves, and split among tiles.
SHAPES = [
    (700,),
    (300, 2),
    (41, 9),
    (23, 31),
    (7, 70),
    (3, 1301),
    (4, 5, 9),
    (3, 1, 4, 2, 66),
    (2, 3, 2, 3, 2, 3, 2),
]


def formula(seed, shape, is_exact=False):
    """A random program on windows of three arrays.

    If it `is_exact`, it adds nothing up and returns an array.
    """

    def fn(*arrays):
        rng, values, dtype = np.random.default_rng(seed), [], arrays[0].dtype

        def window():
            index = []
            for length in shape:
                start, step = rng.integers(3), rng.choice([1, 1, 1, 2, -1])
                length = 1 if rng.random() < 0.2 else length
                index.append(slice(start, start + length * abs(step), abs(step)))
            part = arrays[rng.integers(3)][tuple(index)]
            return np.flip(part, rng.integers(len(shape))) if rng.random() < 0.2 else part

        def operand():
            return values[rng.integers(len(values))] if values and rng.random() < 0.6 else window()

        def combined(a, b):
            mask, positions = rng.random(shape) < 0.5, rng.integers(-a.size, a.size, shape)
            choices = [
                lambda: a + b,
                lambda: a - -b,
                lambda: -a * b + a,
                lambda: a / (2 + b * b),
                lambda: np.sqrt(abs(a) + 1),
                lambda: np.maximum(a, 0.9 * b) - np.minimum(b, 1),
                lambda: np.where(mask, a, 2 * b),
                lambda: np.where(a > 1.01 * b, a, 0),
                lambda: (a * np.arange(shape[-1], dtype=np.int32) / shape[-1]).astype(dtype),
                lambda: a.ravel()[positions] * b,
                lambda: np.diff(a + b, axis=0).sum(0) / shape[0] + a,
                lambda: np.sin(a) * b,
                lambda: (a / 3) ** 3 + (2 + b**2) ** -2,
                lambda: a * b.mean(rng.integers(len(shape)), keepdims=True),
                lambda: a + np.vdot(b, b) / b.size,
                lambda: (
                    np.bincount(positions.ravel() % 5, (a + b + mask).ravel())[positions % 5]
                    / positions.size
                ),
                lambda: written(a * b + mask, b - a + mask),
                lambda: added_at(a * b, positions % (a * b).size, a - b + mask),
            ]
            return choices[rng.integers(10 if is_exact else len(choices))]()

        for _ in range(24):
            value = combined(operand(), operand())
            values.append(value / (1 + abs(value) / 4))
        return (
            values[-1] + values[-2] + values[-3]
            if is_exact
            else weighted(*values[::5], *arrays) + np.sum(values[-1])
        )

    return fn


def written(array, update):
    inside = (..., slice(1, -1)) if array.shape[-1] > 8 else slice(1, None)
    array[inside] = update[inside] * array[inside] + np.flip(array)[inside]
    return array


def added_at(array, positions, updates):
    np.add.at(array.reshape(-1), positions, updates / positions.size * array.size)
    return array


def arrays_for(shape, seed=0):
    return [random(*(2 * length + 2 for length in shape), seed=seed + n) for n in range(3)]


@pytest.mark.parametrize("shape", SHAPES[:-1], ids=str)
@pytest.mark.parametrize("seed", range(3))
def test_random_formulas(seed, shape, compilations):
    assert_gradient(formula(seed, shape), *arrays_for(shape), rtol=2e-5)
    assert not compilations


def test_more_axes_than_a_loop_has():
    assert_gradient(
        lambda x, y: weighted(x * y[..., :1] + x), random(*SHAPES[-1]), random(*SHAPES[-1], seed=1)
    )


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("shape", SHAPES[:6], ids=str)
def test_a_replay_rounds_as_numpy_does(shape, dtype):
    fn, arrays = formula(7, shape, is_exact=True), [x.astype(dtype) for x in arrays_for(shape)]
    gradient = mpiad.grad(
        lambda *arrays: (np.sum(result := fn(*arrays)), result), (0, 1, 2), has_aux=True, jit=True
    )
    for _ in range(2):
        _, result = gradient(*arrays)
    assert mpiad.stats(gradient).replayed == 1
    np.testing.assert_array_equal(result, fn(*arrays), strict=True)


def test_any_byte_but_zero_is_a_true_flag():
    mask = np.resize(np.array([0, 255, 1, 7], np.uint8), 40).view(bool)
    np.testing.assert_array_equal(
        mpiad.grad(lambda x: np.sum(x * mask + x))(random(40)), np.resize([1, 2, 2, 2], 40)
    )


def both_ways(code, inputs, care, bars):
    for order in (code.instructions, fused.nested(code)):
        pair = sweeps.forward_backward(
            code, tuple(x.is_inexact for x in code.inputs), (True,) * len(bars), care, order
        )
        with np.errstate(all="ignore"):
            results, kept = pair.forward(0, list(map(np.copy, inputs)))
            yield (
                results,
                pair.backward(0, kept, [*map(np.copy, bars), *[None] * len(inputs)]),
                pair,
            )


@pytest.mark.parametrize("care", Care)
def test_slopes_at_special_points_are_those_of_numpys_instructions(care):
    points = [-np.inf, -1.0, 0.0, 0.3, 1.0, 2.0, np.inf, np.nan]
    a, b, bar = np.array(
        list(itertools.product(points, points, [0.0, 1.5, np.inf, np.nan]))
    ).T.copy()
    ufuncs = [f for f in slopes.OF_REAL_NUMBERS if f.__name__ in formulas.POINTWISE]
    makers = [
        lambda code, *operands, f=f: elementwise.apply(code, f, *operands[: f.nin]) for f in ufuncs
    ]
    makers += [
        lambda code, x, _, n=n: elementwise.integer_power(code, x, n) for n in (-3, -1, 3, 4)
    ]
    makers.append(
        lambda code, x, y: moves.where(code, elementwise.apply(code, np.greater_equal, x, y), x, y)
    )
    for name, make in zip([*ufuncs, -3, -1, 3, 4, "where"], makers, strict=True):
        code = Code([(a.shape, a.dtype)] * 2)
        code.outputs = [make(code, *code.inputs)]
        (values, expected, _), (results, found, _) = both_ways(code, [a, b], care, [bar])
        np.testing.assert_array_equal(results, values, err_msg=str(name))
        for one, other in zip(found, expected):
            assert one is other is None or np.allclose(
                one, other, rtol=1e-14, atol=0, equal_nan=True
            ), name


def test_what_is_kept_is_the_operands_or_else_a_smaller_result():
    def kept_bytes(make):
        code = Code([((100,), np.dtype(float))] * 4 + [((10,), np.dtype(int))])
        code.outputs = [make(code, *code.inputs)]
        inputs = [*random(4, 100), np.arange(10)]
        *_, pair = list(both_ways(code, inputs, Care.PLAIN, [np.ones(code.outputs[0].shape)]))[1]
        return pair.residual_bytes + sum(
            x.nbytes for x in itertools.compress(inputs[:4], pair.reads)
        )

    def product(code, a, b, *_):
        y = elementwise.apply(code, np.multiply, a, b)
        return elementwise.apply(code, np.sqrt, elementwise.apply(code, np.multiply, y, a))

    def square_of_a_sum(code, a, b, c, d, _):
        for x in (b, c, d):
            a = elementwise.apply(code, np.add, a, x)
        return elementwise.apply(code, np.square, a)

    def square_of_a_few(code, a, *others):
        return elementwise.apply(code, np.square, parts.gather(code, a, others[-1]))

    assert list(map(kept_bytes, (product, square_of_a_sum, square_of_a_few))) == [1600, 800, 80]


def test_a_fluid_at_rest_takes_one_gradient(monkeypatch):
    """Its velocity is on the kink of `abs`, and does not move with the depth."""

    def fn(depth):
        state = np.zeros((len(depth), 2))
        state[:, 0] = depth
        return np.sum(abs(state[:, 1] / state[:, 0]) + np.sqrt(state[:, 0]))

    monkeypatch.setattr("mpiad.gradient.evaluation.of_a_recording", None)
    for fuses in (False, True):
        monkeypatch.setattr("mpiad.execute.choosing.repays_fusing", lambda *_, fuses=fuses: fuses)
        np.testing.assert_allclose(mpiad.grad(fn)(random(9)), 0.5 / np.sqrt(random(9)))


def test_a_quotient_that_can_move_still_has_its_kinks_cancel():
    def fn(flow, depth):
        return np.sum(
            np.maximum(flow / depth, 0) - np.maximum(-flow / depth, 0) + abs(flow / depth) ** 2
        )

    gradients = mpiad.grad(fn, (0, 1))(np.zeros(9), random(9))
    np.testing.assert_allclose(gradients, [1 / random(9), np.zeros(9)], atol=1e-9)


def test_an_index_array_that_is_used_twice_is_gathered_once(monkeypatch):
    left, right = np.random.default_rng(0).integers(50, size=(2, 400))
    gathers, gather = set(), assembly.Assembler.gather
    monkeypatch.setattr(
        assembly.Assembler,
        "gather",
        lambda loop, *args: gathers.add(args) or gather(loop, *args),
    )
    assert_gradient(lambda u: score((u[right] - u[left]) * (1 + u[right] * u[left])), random(50))
    assert len(gathers) == 2
