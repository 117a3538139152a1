"""A memo keeps its gradient while it answers from this recording, for the same variable.

Otherwise it is an error.
"""

import collections
import dataclasses
import functools
import hashlib
import pickle
import zlib

import numpy as np
import pytest
import scipy.sparse.linalg
from leaking import POINT, assert_each_is_lost, assert_each_is_right, assert_refused, named, total
from support import comm, line_of

import mpiad


@dataclasses.dataclass(frozen=True)
class Point:
    first: float
    second: float


KEYS = {
    "number": lambda x: x[0],
    "float": lambda x: float(2 * x[0]),
    "tuple": tuple,
    "nested": lambda x: (3, "a", tuple(x.tolist())),
    "rounded": lambda x: round(x[0], 12),
    "rounded array": lambda x: tuple(np.round(x, 12)),
    "rounded by hand": lambda x: int(x[0] * 1e12),
    "bytes": lambda x: x.tobytes(),
    "bytes of a copy": lambda x: (2 * x).round(10).tobytes(),
    "str": str,
    "f-string": lambda x: f"{x[0]:.10g}_{len(x)}",
    "hash": lambda x: hash(x.tobytes()),
    "hash of a whole number": lambda x: hash(x[2]),
    "digest": lambda x: hashlib.sha1(x).hexdigest(),
    "binary digest": lambda x: hashlib.md5(pickle.dumps(x)).digest(),
    "checksum": lambda x: zlib.crc32(x),
    "dataclass": lambda x: Point(x[0], x[1]),
    "frozenset": lambda x: frozenset(x),
}


def solve(x):
    return np.exp(x[0])


def checked(memo, key, x):
    if key not in memo:
        memo[key] = solve(x)
    return memo[key]


def fetched(memo, key, x):
    if (result := memo.get(key)) is None:
        result = memo.setdefault(key, solve(x))
    return result


def attempted(memo, key, x):
    try:
        return memo[key]
    except KeyError:
        memo.update({key: solve(x)})
        return memo[key]


def memoised(name, way=checked, kind=dict):
    """A program with a memo of its own."""
    memo = kind()

    def program(x):
        return way(memo, KEYS[name](x), x)

    program.__name__, program.__wrapped__ = f"{way.__name__} by {name} in a {kind.__name__}", way
    return program


def memos():
    others = [
        (fetched, dict),
        (attempted, dict),
        (checked, collections.OrderedDict),
        (fetched, collections.OrderedDict),
    ]
    return [
        *map(memoised, KEYS),
        *(memoised("tuple", *other) for other in [*others, (checked, collections.UserDict)]),
    ]


def cached():
    function = functools.lru_cache(lambda *key, scale: scale * solve(key))
    return lambda x: function(*x, scale=x[1])


def test_an_answer_from_an_earlier_call():
    programs = [*memos(), cached()]
    for program in programs:
        program(POINT)
    assert_each_is_lost(programs)


def test_a_miss_and_a_hit_for_the_same_variable():
    def twice(program):
        return functools.wraps(program)(lambda x: program(x) * np.sum(x * x) + program(x.copy()))

    assert_each_is_right([*map(twice, [*memos(), cached()])])


def test_an_answer_for_another_variable():
    def for_both(program):
        return functools.wraps(program)(lambda x: [program(x[:3]), program(x[3:])])

    def also_for_a_constant(program):
        return functools.wraps(program)(lambda x: [program(x[:3]), program(POINT)])

    programs = [
        *map(for_both, [*memos(), cached()]),
        *map(also_for_a_constant, [*memos()[:3], cached()]),
    ]
    assert_each_is_lost(programs, point=np.tile(POINT, 2))


@pytest.mark.parametrize(
    "name", ["bytes", "str", "hash", "digest", "nested bytes", "set", "list", "index"]
)
def test_a_state_that_is_kept_beside_its_key(name):
    kept = {"key": None, "seen": set() if name == "set" else []}
    key_of = KEYS.get(name, lambda x: (x.tobytes(), 3) if name == "nested bytes" else tuple(x))

    def fn(x):
        key = key_of(x)
        if name in ("set", "list"):
            is_known = key in kept["seen"]
            kept["seen"] = type(kept["seen"])([key])
        elif name == "index":
            is_known = len(kept["seen"]) and kept["seen"].index(key) == 0
            kept["seen"].append(key)
        else:
            is_known, kept["key"] = key == kept["key"], key
        if not is_known:
            kept["state"] = solve(x)
        return kept["state"]

    np.testing.assert_allclose(mpiad.grad(fn)(POINT), [np.exp(1.5), 0, 0])
    assert_refused(fn, text="Empty the cache")


@pytest.mark.parametrize(
    "key_of", [KEYS["number"], KEYS["rounded"], lambda x: float(str(x[0]))], ids=range(3)
)
def test_a_state_that_is_kept_beside_a_set_of_numbers(key_of):
    kept = {"seen": set()}

    def fn(x):
        if (key := key_of(x)) not in kept["seen"]:  # <-
            kept["seen"].add(key)
            kept["state"] = solve(x)
        return kept["state"] + x[1]

    np.testing.assert_allclose(mpiad.grad(fn)(POINT), [np.exp(1.5), 1, 0])
    with pytest.raises(mpiad.Error, match=line_of(fn)):
        mpiad.grad(fn)(POINT)


MERGED = named(
    {
        "set": lambda x: sum(set(x)),
        "display": lambda x: [*{x[0], x[1]}],
        "comprehension": lambda x: sum({v: v * v for v in x}.values()),
        "pairs": lambda x: dict(zip(x, np.sin(x)))[x[0]],
        "counter": lambda x: sum(v * count for v, count in collections.Counter(x).items()),
        "fromkeys": lambda x: list(dict.fromkeys(x)),
        "with a constant": lambda x: [k for k, _ in {1.0: "a", x[0]: "b"}.items()],
    }
)


def test_keys_that_are_equal_by_chance():
    assert_each_is_lost(MERGED, point=np.ones(3))
    assert_each_is_right(MERGED)


def test_a_history_and_a_table_are_free():
    history, table = {}, {1.5: 2.0, "1.50": 3.0}

    def logs(x):
        history[tuple(x)] = history[x.tobytes()] = value = total(x**2)
        print(len(set(x * 0)), history.setdefault(str(x), value))
        return history[tuple(x)]

    def looks_up(x):
        return x * table[round(x[0], 2)] * table[f"{x[0]:.2f}"]

    def stops_at_an_output_time(x):
        time = x[0] / 4
        time += min(x[1], 0.5 - time)
        if str(x) in seen:
            print("again")
        return 2 * x if time in (0.25, 0.5) else x

    seen = {str(POINT)}
    logs(POINT)
    assert_each_is_right([logs, looks_up, stops_at_an_output_time])


@pytest.mark.ranks(2)
def test_a_key_that_was_received_and_is_passive():
    factorised = functools.cache(
        lambda dt: scipy.sparse.linalg.splu(scipy.sparse.csc_array(dt * np.eye(3)))
    )
    weights = {0.5: np.arange(3.0)}

    def fn(x):
        for _ in range(2):
            dt = comm.allreduce(0.25)
            x = factorised(dt).solve(x) * weights[dt]
        return comm.allreduce(x.sum())

    fn(POINT)
    np.testing.assert_allclose(mpiad.grad(fn)(POINT + comm.rank), [0, 4, 16])
