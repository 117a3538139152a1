"""A float that is taken apart into integers is an error where it is put together again.

Coarse steps have no slope.
"""

import fractions
import math
import struct

import numpy as np
import pytest
from leaking import POINT, assert_each_is_lost, assert_each_is_right, assert_refused, named
from support import comm, line_of, rank

import mpiad

DIGITS, TOLERANCE, NANOMETRE = 7, 1e-9, 1e-9
WORK = np.zeros(3)
WORK_BITS = WORK.view(np.int64)


def in_two_steps(x):
    scale = 10**DIGITS
    whole = round(x[0] * scale)
    return whole / scale


# At any value, since the source shows the step.
ROUNDED = named(
    {
        "floor": lambda x: math.floor(x[0] * 1e12 + 0.5) / 1e12,
        "int": lambda x: int(x[0] * 1e9) / 1e9,
        "integers only": lambda x: int(10**6 * x[0]) / 10**6,
        "rint": lambda x: np.rint(x * 1e10) * 1e-10,
        "round": lambda x: np.round(x * 10**DIGITS) / 10**DIGITS,
        "method": lambda x: (x * 2**30).round() / 2**30,
        "with a sign": lambda x: np.sign(x + 1) * np.floor(np.abs(x) * 1e8 + 0.5) / 1e8,
        "astype": lambda x: (x * 1e12).astype(np.int64) / 1e12,
        "by a step": lambda x: np.ceil(x / 1e-9) * 1e-9,
        "floor division": lambda x: x[0] // 1e-9 * 1e-9,
        "remainder": lambda x: x - x % 1e-9,
        "in a list": lambda x: [float(int(v * 1e9)) / 1e9 for v in x.tolist()],
    }
)
ROUNDED += [in_two_steps]


def fixed_point(x):
    cells = np.zeros(3, np.int64)
    cells[:] = np.ldexp(x, 40)
    return np.ldexp(cells.copy() + 1, -40)


def in_place(x):
    x *= 1e10
    np.floor(x, out=x)
    return x


def stored_one_by_one(x):
    y = np.zeros(3)
    for i, n in enumerate((x * 1e9).astype(int)):
        y[i] = n
    return y


def masked_in_place(x):
    y = np.zeros(3)
    y.view(np.uint64)[:] = x.view(np.uint64) >> 8 << 8
    return 2 * y


def packed_in_bytes(x):
    raw = np.zeros(24, np.uint8)
    raw.view(float)[:] = x
    return 2 * raw.copy().view(float)


def mantissa(x):
    fraction, exponent = math.frexp(x[0])
    return math.ldexp(int(fraction * 2**53), exponent - 53)


LARGE = named(
    {
        "a named step": lambda x: round(x[0] / TOLERANCE) * TOLERANCE,
        "a sum": lambda x: sum(int(v * 1e9) for v in x) * 1e-9,
        "an array's sum": lambda x: np.sum(np.array(x * 1e9, int)) * 1e-9,
        "negated": lambda x: -int(x[0] * 1e9) // 3 * 1e-9,
        "divmod": lambda x: divmod(x[0], 1e-9)[0] * 1e-9,
        "ratio": lambda x: (lambda n, d: n / d)(*x[0].as_integer_ratio()),
        "fraction": lambda x: float(fractions.Fraction(x[0]).limit_denominator(10**9)),
        "view": lambda x: 2 * (x.view(np.int64) & ~255).view(float),
        "view as a logarithm": lambda x: x.view(np.int64).astype(float) / 2**52,
        "element of a view": lambda x: 2 * np.array([x.view(np.int64)[1]]).view(float),
        "struct": lambda x: struct.unpack(
            "d", struct.pack("q", struct.unpack("q", struct.pack("d", x[0]))[0] + 1)
        ),
        "buffer": lambda x: (
            np.frombuffer(x.tobytes(), np.uint8)[::-1].copy().view(">f8").astype(float)
        ),
        "from_bytes": lambda x: int.from_bytes(x[0].tobytes(), "little") / 2**52,
        "single bytes": lambda x: np.frombuffer(bytes(list(x.tobytes()))),
    }
)
LARGE += [fixed_point, in_place, stored_one_by_one, masked_in_place, packed_in_bytes, mantissa]


def test_rounding_by_hand_and_bits():
    assert_each_is_lost([*ROUNDED, *LARGE])


def test_rounding_by_hand_at_zero():
    assert_each_is_lost(ROUNDED, point=np.zeros(3))


def test_a_view_from_before_the_call():
    def fn(x):
        WORK[:] = x
        return WORK_BITS / 2**52

    assert_refused(fn, text="integer view")


def interpolated_on_a_fine_grid(x):
    table, position, inverse = np.sqrt(np.arange(40.0)), x * 7.3 * NANOMETRE, 1 / NANOMETRE
    cells = np.floor(position * inverse).astype(int)
    fraction = position * inverse - cells
    cell = int(position[0] / NANOMETRE)
    corner = cell * NANOMETRE
    return (
        table[cells] * (1 - fraction)
        + table[cells + 1] * fraction
        + (position[0] - corner) * inverse
    )


def nearest_image(x):
    distance = (x - x[0]) * NANOMETRE
    distance -= 1.7e-9 * np.round(distance / 1.7e-9)
    return (distance - 1.1e-9 * np.round(distance / 1.1e-9)) / NANOMETRE


def coarse(x):
    return (
        x
        + np.floor(x * 100 + 0.5) / 100
        + int(x[0] * 1.1e3) / 1e3
        + x % 0.7
        + x // 0.7
        + np.round(x * 1e3, 2)
    )


def only_shown(x):
    print(int(x[0] * 1e9) / 1e9, hex(x.view(np.uint64).sum()), hash(x[0]), round(x[1] * 1e12))
    return x**2


def sorted_by_keys(x):
    keys = (x * 2**40).astype(np.int64)
    return x[np.argsort(keys)] * np.take([1.0, 2.0, 3.0], keys >> 40) * (1 + (keys[0] > keys[1]))


def integer_fields(x):
    particles = np.zeros(3, [("id", int), ("mass", float)])
    particles["id"], particles["mass"] = [10**9, 2, 3], x
    return particles["mass"] * (particles["id"] & 7 | 1)


def test_steps_that_are_meant_and_integers_that_are_only_shown(capsys):
    programs = [
        interpolated_on_a_fine_grid,
        nearest_image,
        coarse,
        only_shown,
        sorted_by_keys,
        integer_fields,
    ]
    assert_each_is_right([*programs, *programs[:3]], point=POINT + 0.0123456, step=1e-7)


@pytest.mark.ranks(3)
def test_a_reproducible_sum_across_ranks():
    def fn(x):
        mine, total = np.rint(x * 2**40 * (rank == 1)).astype(np.int64), np.zeros(3, np.int64)
        comm.gather(hash(x[0]))
        comm.Reduce(mine, total)  # <-
        return total.sum() / 2**40 if rank == 0 else None

    with pytest.raises(mpiad.LostDerivative, match=f"rank 1, {line_of(fn)}"):
        mpiad.grad(fn)(POINT)
