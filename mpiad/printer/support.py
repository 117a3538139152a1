"""What a printed adjoint may call.

Each module gets a copy of the definitions that it uses, without annotations.
"""

import collections
import contextlib
import functools
import itertools
import math  # noqa: F401, RUF100
import types
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from mpi4py import MPI

from mpiad.gradient.special.cancellation import before_noise

# A module has the values that these had when it was printed.
PROC_NULL, ANY_SOURCE, ANY_TAG, DIGEST = MPI.PROC_NULL, MPI.ANY_SOURCE, MPI.ANY_TAG, ""


@contextlib.contextmanager
def private(
    comm: Any, ranks: int, groups: Sequence[Sequence[Sequence[int]]] = ()
) -> Iterator[list[Any]]:
    """Communicators that no other code uses: a duplicate, and one for each list of groups of ranks."""
    if comm.size != ranks:
        raise ValueError(
            f"This adjoint is for {ranks} ranks, not {comm.size}. Print it again on {comm.size}."
        )
    comms = [comm.Dup()]
    for among in groups:
        mine = [(group[0], group.index(comm.rank)) for group in among if comm.rank in group]
        comms.append(comm.Split(*mine[0]) if mine else comm.Split(MPI.UNDEFINED))
    try:
        with np.errstate(all="ignore"):
            yield comms
    finally:
        for own in filter(None, comms):
            own.Free()


def checked(comm: Any, name: str, given: Any, like: Any, is_fixed: bool = False) -> Any:
    """A copy of an argument, in the form that it had when this was printed.

    Otherwise an error on all ranks.
    """

    def copied(given: Any, like: Any) -> Any:
        if isinstance(like, dict) and isinstance(given, dict) and like.keys() == given.keys():
            return {key: copied(given[key], like[key]) for key in like}
        if isinstance(like, list) and isinstance(given, list | tuple) and len(like) == len(given):
            return list(map(copied, given, like))
        if like is ... or (given is None and isinstance(like, types.SimpleNamespace | None)):
            return given
        if isinstance(like, types.SimpleNamespace):
            return copied({name: getattr(given, name, None) for name in vars(like)}, vars(like))
        if isinstance(like, dict | list | None):
            raise TypeError("it has another structure")
        if np.shape(given) != np.shape(like):
            raise ValueError(f"it has shape {np.shape(given)} in place of {np.shape(like)}")
        if not is_fixed:
            return np.asarray(given).astype(like.dtype, "C", "same_kind")[()]
        if not np.array_equal(given, like, equal_nan=np.asarray(like).dtype.kind in "fc"):
            raise ValueError("it has another value")
        return given

    try:
        result, problem = copied(given, like), None
    except (TypeError, ValueError) as error:
        result, problem = (
            None,
            f"On rank {comm.rank}, {name} is not what this adjoint was printed for: {error}.",
        )
    agree(comm, problem)
    return result


def agree(comm: Any, problem: str | None) -> None:
    """Raise on all ranks if any has a problem."""
    for first in filter(None, comm.allgather(problem)):
        raise ValueError(f"{first} Print the adjoint again for these arguments.")


def check_shared(comm: Any, name: str, x: Any) -> None:
    """A replicated argument is one variable, so all ranks must pass the same."""
    first = comm.bcast(x)
    if not comm.allreduce(
        np.allclose(x, first, 64 * np.finfo(x.dtype).eps, 0, equal_nan=True), MPI.LAND
    ):
        raise ValueError(f"{name} is replicated, but differs among the ranks. Broadcast it first.")


class Decisions:
    """This code follows the branches that the program took when it was printed."""

    def __init__(self, comm: Any) -> None:
        self.comm, self.problem = comm, ""

    def expect(self, value: Any, recorded: Any, line: str) -> None:
        if not self.problem and not np.array_equal(value, recorded, equal_nan=True):
            self.problem = (
                f"On rank {self.comm.rank}, {line} decides otherwise than when this adjoint was"
                " printed."
            )

    def confirm(self) -> None:
        if self.comm.name != "unchecked":
            agree(self.comm, self.problem)


class Nearby:
    """The sweeps at the arguments and around them.

    Methods are collective. `argnums` is as for `mpiad.grad`.
    """

    def __init__(
        self, sweeps: Any, args: Any, comms: Any, argnums: Any, epsilon: float, replicated: Any = ()
    ) -> None:
        self.sweeps, self.args, self.comms, self.argnums = sweeps, args, comms, argnums
        self.epsilon, self.replicated, self.comm = epsilon, replicated, comms[0]
        self.value, self.first = sweeps(*args, *comms)
        self.gradient = self.leaves(self.first)

    def result(self) -> tuple[Any, Any]:
        found = self.mapped(
            lambda path, x, bar: self.gradient[path].astype(bar.dtype)[()], self.first
        )
        return self.value, (
            tuple(found.values()) if isinstance(self.argnums, tuple) else found[self.argnums]
        )

    def settled(
        self, may_be_patched: bool = False, tests_equality: bool = False, reach: float = np.inf
    ) -> "Nearby":
        """At a tie, the sweeps follow a convention.

        Where both sides agree on another slope, that is the right one.
        """
        is_open = {path: np.ones(bar.shape, bool) for path, bar in self.gradient.items()}
        # The second is for a formula that cancels at the first.
        narrow, wide = self.epsilon**0.57, self.epsilon**0.33
        steps = [narrow, wide]
        for step in steps:
            one = self.side(step)
            if isinstance(one, dict) and not self.anywhere(
                is_open[p] & self.differs(one, p) for p in is_open
            ):
                break
            other = self.side(-step)
            if step <= narrow and isinstance(one, ValueError) and isinstance(other, ValueError):
                if step < narrow:
                    return self.on_its_path(one)
                steps[1] = 16 * self.epsilon  # The branches may only be close to a tie.
            if isinstance(one, dict) != isinstance(other, dict):
                one, other = (
                    (one, self.side(4 * step))
                    if isinstance(one, dict)
                    else (other, self.side(-4 * step))
                )
            for path, bar in (
                self.gradient.items() if isinstance(one, dict) and isinstance(other, dict) else ()
            ):
                mean, agrees = (one[path] + other[path]) / 2, self.is_close(one[path], other[path])
                stands = self.is_close(one[path] + bar - mean, one[path])
                is_outside = ~(np.abs(bar - mean) <= 10 * np.abs(one[path] - other[path]))
                self.gradient[path] = np.where(
                    is_open[path] & (agrees | is_outside) & ~stands, mean, bar
                )
                is_open[path] &= ~(agrees | stands)
            if not self.anywhere(is_open.values()):
                break
        is_in_doubt = may_be_patched and (
            self.may_be_at_a_tie() or (tests_equality and not self.is_steady())
        )
        return self.beyond_rounding(reach) if is_in_doubt else self

    def is_steady(self) -> bool:
        """Whether the gradients at two distances, where most formulas have digits, lead back to
        this one.
        """
        near, far = (self.there(self.epsilon**0.16 / shrink) for shrink in (16, 4))
        return not self.anywhere(self.differs({p: (4 * near[p] - far[p]) / 3}, p) for p in near)

    def may_be_at_a_tie(self) -> bool:
        """Whether an argument has zeros or equal neighbours, or the convention fails after the
        least step.
        """
        usual, side, flags = self.leaves(self.first), self.there(16 * self.epsilon), []
        self.mapped(
            lambda path, x, bar: flags.extend([np.equal(x, 0), np.diff(np.ravel(x)) == 0]),
            self.first,
        )
        return self.anywhere([*flags, *(~self.is_close(side[path], usual[path]) for path in side)])

    def on_its_path(self, reason: ValueError) -> "Nearby":
        """For branches that are tied and hold on neither side.

        A kink could cancel with them, so there must be none.
        """
        self.comm.name = "unchecked"
        sides = [self.moved(sign * 16 * self.epsilon)[1] for sign in (1, -1)]
        self.comm.name = ""
        if self.anywhere(self.differs(side, path) for side in sides for path in side):
            line = str(reason).partition(" decides otherwise")[0]
            raise ValueError(
                f"{line} is tied, and the function has a kink here too. Start from other arguments."
            )
        return self

    def beyond_rounding(self, reach: float) -> "Nearby":
        """For a formula that is patched at the arguments, and cancels around them.

        No step exceeds `reach`.
        """

        def joined(gradient: Any) -> Any:
            return np.concatenate([[], *map(np.ravel, gradient.values())])

        def at(sign: int, step: float) -> Any:
            return joined(self.there(sign * step)) if step < reach else np.nan * found

        def largest(x: Any) -> float:
            return float(
                self.comm.allreduce(np.abs(x).max(initial=0, where=np.isfinite(x)), MPI.MAX)
            )

        found = joined(self.gradient)
        one = before_noise(functools.partial(at, 1), found, self.epsilon, largest)
        if self.anywhere([np.isinf(one)]):
            raise ValueError(
                "A formula that is patched here cancels too much for a slope. Start from other"
                " arguments."
            )
        if self.anywhere([np.isfinite(one)]) and self.side(self.epsilon**0.16 / 16):
            other = before_noise(
                functools.partial(at, -1),
                closest := at(-1, self.epsilon**0.57),
                self.epsilon,
                largest,
            )
            other = np.where(np.isnan(other), closest, other)
            # Or the other side is outside the domain.
            agrees = ~(np.abs(one - other) > 0.1 * np.abs(one))
            found = np.where(
                np.isnan(one), found, np.where(agrees, one, joined(self.leaves(self.first)))
            )
            for path, bar in self.gradient.items():
                part, found = np.split(found, [bar.size])
                self.gradient[path] = (part if np.iscomplexobj(bar) else part.real).reshape(
                    bar.shape
                )
        return self

    def side(self, step: float) -> Any:
        """The gradient there.

        None if the function jumps or has no derivative, or the error if a branch differs.
        """
        try:
            value, gradient, changes = self.moved(step)
        except ValueError as error:
            if "decides otherwise" not in str(error):
                raise
            return error
        expected = self.comm.allreduce(
            sum(np.abs(gradient[path] * changes[path]).sum() for path in changes) * abs(step)
        )
        jumps = not abs(value - self.value) <= 10 * expected + 100 * self.epsilon * abs(self.value)
        return None if self.anywhere([jumps]) else gradient

    def there(self, step: float) -> Any:
        """The gradient, which is NaN if a branch differs."""
        try:
            return self.moved(step)[1]
        except ValueError as error:
            if "decides otherwise" not in str(error):
                raise
            return {path: np.nan * bar for path, bar in self.gradient.items()}

    def differs(self, gradient: Any, path: str) -> Any:
        return ~self.is_close(gradient[path], self.gradient[path])

    def moved(self, step: float, has_signs: bool = False) -> tuple[Any, Any, Any]:
        """The value and the gradient after a step in a fixed direction, and that.

        Zeros grow and all else shrinks.
        """
        changes = {}

        def move(path: str, x: Any, bar: Any) -> Any:
            x, owner = (
                np.asarray(x, bar.dtype),
                0 if path in self.replicated else 1 + self.comm.rank,
            )
            a, b, c = np.random.default_rng([owner, *path.encode()]).uniform(
                0.5, 1.5, (3, *x.shape)
            )
            size = np.where(
                np.isfinite(x) & (x != 0), -x, np.abs(x).max(initial=0, where=np.isfinite(x)) or 1
            )
            changes[path] = (
                size
                * (a + 0.5j * b if x.dtype.kind == "c" else a)
                * np.where(has_signs & (c < 1), -1, 1)
            )
            return (x + step * changes[path]).astype(x.dtype)

        args = dict(enumerate(self.args)) | self.mapped(move, self.first)
        value, gradient = self.sweeps(*args.values(), *self.comms)
        return value, self.leaves(gradient), changes

    def mapped(self, function: Any, gradient: Any) -> dict[int, Any]:
        """By position, the arguments with `function(path, x, x_bar)` for each leaf."""

        def walk(path: str, x: Any, bar: Any) -> Any:
            if isinstance(bar, dict):
                return {key: walk(f"{path}[{key!r}]", x[key], bar[key]) for key in bar}
            if isinstance(bar, list | tuple):
                return type(bar)(walk(f"{path}[{n}]", x[n], part) for n, part in enumerate(bar))
            return None if bar is None else function(path, x, np.asarray(bar))

        pairs = (
            zip(self.argnums, gradient)
            if isinstance(self.argnums, tuple)
            else [(self.argnums, gradient)]
        )
        return {n: walk(f"[{n}]", self.args[n], bar) for n, bar in pairs}

    def leaves(self, gradient: Any) -> dict[str, Any]:
        found: dict[str, Any] = {}
        self.mapped(lambda path, x, bar: found.setdefault(path, bar), gradient)
        return found

    def is_close(self, a: Any, b: Any) -> Any:
        return np.abs(a - b) <= min(0.1, 10 * self.epsilon**0.4) * np.abs(b).max(
            initial=0, where=np.isfinite(b)
        )

    def anywhere(self, flags: Any) -> bool:
        return bool(self.comm.allreduce(any(map(np.any, flags)), MPI.LOR))


def without_shortcut(nearby: Nearby, line: str, by_slopes: bool = False) -> tuple[Any, Any]:
    """The result, unless central differences with two steps, or else gradients, agree that its
    gradient is off.
    """
    comm, found = nearby.comm, {}
    comm.name = "unchecked"  # The differences are those of the recorded path.

    def along(gradient: Any, changes: Any) -> Any:
        own = [path for path in changes if comm.rank == 0 or path not in nearby.replicated]
        terms = np.concatenate(
            [[], *(np.real(gradient[path] * changes[path]).ravel() for path in own)]
        )
        return comm.allreduce(np.array([terms.sum(), terms @ terms]))

    def rise(step: float) -> tuple[Any, Any]:
        value, gradient, changes = nearby.moved(step, has_signs=True)
        return step * along(gradient, changes)[0] if by_slopes else value - nearby.value, changes

    for step in (1e-3, 1e-2, 1e-4):
        (ahead, changes), (behind, _) = rise(step), rise(-step)
        found[step], bend = (ahead - behind) / (2 * step), abs(ahead + behind) / step
        if step == 1e-3:
            slope, squares = along(nearby.gradient, changes)
            bound = max(1e-4, 10 * nearby.epsilon**0.5) * squares**0.5 + 1e-3 * bend
            if not nearby.anywhere([abs(found[step] - slope) > bound]):
                return nearby.result()
    doubts = [
        (found[short], abs(found[long] - found[short]))
        for short, long in ((1e-4, 1e-3), (1e-3, 1e-2))
    ]
    if nearby.anywhere(
        abs(d - slope) > bound + bend + 3 * doubt and doubt <= 0.1 * abs(d) for d, doubt in doubts
    ):
        raise ValueError(
            f"The gradient differs from central differences. A test such as that at {line} skips"
            " work at these very arguments, or ends a solver before its derivative has converged."
            " Start from other arguments."
        )
    return nearby.result()


def saved(rank: int) -> dict[str, Any]:
    """The rank's large constants, from the file beside this one."""
    path = Path(__file__).with_suffix(".npz")
    with np.load(path) as file:
        if file["digest"] != DIGEST:
            raise ValueError(f"{path} belongs to another adjoint. Save this one again.")
        places = (key.partition("@") for key in file)
        return {
            name: file[name + at + owner] for name, at, owner in places if owner in ("", str(rank))
        }


class Requests:
    """Numbered requests, for messages whose order or envelope is known only as the program runs.

    Request -n is the adjoint of request n. Messages on one channel match in the order of their
    posts, so an adjoint is held until those of all later posts on its channel have gone out. Peers
    and tags are numbered as by the MPI library under which this was printed.
    """

    def __init__(self) -> None:
        self.numbers = itertools.count(1)
        self.calls: dict[int, Any] = {}
        self.taped: list[int] = []
        self.channels: dict[Any, list[int]] = collections.defaultdict(list)
        self.sending: collections.deque[Any] = collections.deque()

    def isend(
        self, comm: Any, x: Any, dest: int, tag: int, mode: str = "Isend", **kind: Any
    ) -> int:
        data = np.array(x, order="C").ravel()
        if "reverses" in kind:  # An adjoint is as long as the message that really travelled.
            data = data[: self.calls[kind["reverses"]].count // data.itemsize]
        start = functools.partial(getattr(comm, mode), [data, MPI.BYTE], self.peer(dest), tag)
        return self.post(start, comm=comm, role=mode, peer=dest, tag=tag, data=data, **kind)

    def irecv(self, comm: Any, like: Any, source: int, tag: int, **kind: Any) -> int:
        data = np.empty_like(
            self.calls[kind["reverses"]].data if "reverses" in kind else np.ravel(like)
        )
        start = functools.partial(comm.Irecv, [data, MPI.BYTE], self.peer(source), self.tag(tag))
        return self.post(start, comm=comm, role="Irecv", peer=source, tag=tag, data=data, **kind)

    def icollective(self, comm: Any, start: Callable[..., Any], x: Any, y: Any, **kind: Any) -> int:
        x, y = np.array(x, order="C"), np.array(y, order="C")
        return self.post(
            functools.partial(start, x, y), comm=comm, role="all", peer=0, tag=0, data=y, **kind
        )

    def post(
        self, start: Callable[[], Any], is_taped: bool = False, reverses: int = 0, **fields: Any
    ) -> int:
        number = -reverses or next(self.numbers)
        call = self.calls[number] = types.SimpleNamespace(
            start=start, is_open=True, count=0, **fields
        )
        if not reverses:
            call.request = start()
            self.taped += [number] * is_taped
            return number
        waiting = self.channels[self.channel(reverses)]
        while waiting and -waiting[-1] in self.calls:
            released = self.calls[-waiting.pop()]
            released.request = released.start()
        return number

    def channel(self, number: int) -> tuple[Any, ...]:
        call = self.calls[number]
        return (
            call.comm.handle,
            call.role.endswith("send"),
            call.role == "all",
            int(call.peer),
            int(call.tag),
        )

    def wait_send(self, number: int) -> tuple[int, int]:
        """The data are a copy, so only a synchronous send has to block."""
        call = self.calls[number]
        call.is_open = False
        if call.role == "Issend":
            call.request.Wait()
        self.sending.append(call.request)
        while self.sending and self.sending[0].Test():
            self.sending.popleft()
        return call.peer, call.tag

    def wait_recv(self, number: int, old: Any, comm: Any = None) -> tuple[Any, int, int, int]:
        """The buffer after the message, and the message's source, tag and bytes."""
        if number not in self.calls:  # This is the adjoint of a send that had no wait.
            self.irecv(
                comm, old, self.calls[-number].peer, self.calls[-number].tag, reverses=-number
            )
        call, status, new = self.calls[number], MPI.Status(), np.array(old, order="C")
        call.request.Wait(status)
        is_void = call.peer == PROC_NULL or status.Is_cancelled()
        call.peer, call.tag, call.count = (
            (PROC_NULL, 0, 0) if is_void else (status.source, status.tag, status.count)
        )
        arrived = call.data[: call.count // new.itemsize]
        new.reshape(-1)[: arrived.size], call.is_open = arrived, False
        return new[()], call.peer, call.tag, call.count

    def wait_collective(self, number: int) -> Any:
        call = self.calls[number]
        call.request.Wait()
        call.is_open = False
        return call.data

    def ready(self, numbers: Sequence[int], blocks: bool) -> int:
        """The position of a request whose wait would not block, or -1."""
        calls = [
            (position, self.calls[n]) for position, n in enumerate(numbers) if self.calls[n].is_open
        ]
        while True:
            found = next((position for position, call in calls if call.request.Get_status()), -1)
            if found >= 0 or not blocks or not calls:
                return found

    def probe(self, comm: Any, source: int, tag: int, blocks: bool) -> tuple[int, int, int, int]:
        status = MPI.Status()
        if source == PROC_NULL:
            return 1, source, tag, 0
        found = (comm.Probe if blocks else comm.Iprobe)(self.peer(source), self.tag(tag), status)
        return (1, status.source, status.tag, status.count) if found else (0, 0, 0, 0)

    def drop(self, number: int) -> None:
        if self.calls[number].role == "Irecv":
            self.calls[number].request.Cancel()

    def finish(self) -> None:
        """End a sweep. All envelopes are known now, and all sends can complete."""
        MPI.Request.Waitall(
            [call.request for call in self.calls.values() if call.role.endswith("send")]
        )
        for number in self.taped:
            self.channels[self.channel(number)].append(number)

    @staticmethod
    def peer(number: int) -> int:
        return {PROC_NULL: MPI.PROC_NULL, ANY_SOURCE: MPI.ANY_SOURCE}.get(number, number)

    @staticmethod
    def tag(number: int) -> int:
        return MPI.ANY_TAG if number == ANY_TAG else number


def require(condition: Any, text: str) -> None:
    if not condition:
        raise ValueError(text)


def unless_zero(bar: Any, product: Any) -> Any:
    """A cotangent of zero wins over an infinite derivative."""
    return np.where((bar == 0) & np.isnan(product), 0, product)[()]


def each(function: Callable[[float], float], x: Any) -> Any:
    return np.vectorize(function, [np.asarray(x).dtype])(x)[()]


def windows(
    shape: Any, starts: Any, axes: Any, batches: Any, sizes: Any, layout: Any
) -> tuple[Any, Any]:
    """An index for windows of these sizes, moved to lie within the shape, and whether each did so
    by itself.

    The last axis of `starts` runs over `axes`. Along each key of `batches`, a window starts at its
    own position on an axis of `starts`. `layout` has, for each axis of the result, the array's
    axis, or None for one of `starts`.
    """
    inner = [at for at, axis in enumerate(layout) if axis is not None]
    index, inside = [], np.array(True)
    for axis, (length, size) in enumerate(zip(shape, sizes)):
        start = np.zeros(starts.shape[:-1], int)
        if axis in axes:
            start = starts[..., axes.index(axis)].astype(int)
        elif axis in batches:
            start = np.indices(start.shape)[batches[axis]]
        start = np.expand_dims(start, inner)
        inside = inside & (start >= 0) & (start <= length - size)
        offsets = np.arange(size).reshape([-1 if other == axis else 1 for other in layout])
        index.append(np.clip(start, 0, length - size) + offsets)
    *index, inside = np.broadcast_arrays(*index, inside)
    return tuple(index), inside


def gather(x: Any, starts: Any, *description: Any, fill: Any = None) -> Any:
    index, inside = windows(x.shape, starts, *description)
    return x[index] if fill is None else np.where(inside, x[index], fill)[()]


def scatter(
    combine: Any, x: Any, starts: Any, updates: Any, *description: Any, clips: bool = False
) -> Any:
    index, inside = windows(x.shape, starts, *description)
    kept, x = inside | clips, x.copy()
    index, updates = tuple(np.asarray(along)[kept] for along in index), np.asarray(updates)[kept]
    if combine is None:
        x[index] = updates
    else:
        combine.at(x, index, updates)
    return x


def with_padding(x: Any, fill: Any, padding: Any) -> Any:
    """For each axis, how many elements come before, after and in between.

    Fewer than none cut some off.
    """
    for axis, (low, high, between) in enumerate(padding):
        x = np.moveaxis(x, axis, 0)
        spread = np.full((max(0, len(x) * (between + 1) - between), *x.shape[1:]), fill, x.dtype)
        spread[:: between + 1] = x
        x = np.pad(
            spread, [(max(low, 0), max(high, 0))] + [(0, 0)] * (x.ndim - 1), constant_values=fill
        )
        x = np.moveaxis(x[max(-low, 0) : len(x) - max(-high, 0)], 0, axis)
    return x


def sliding_windows(x: Any, sizes: Any, strides: Any, dilations: Any) -> Any:
    """The windows of `x`, along as many new last axes."""
    extents = [(size - 1) * dilation + 1 for size, dilation in zip(sizes, dilations)]
    view = np.lib.stride_tricks.sliding_window_view(x, extents)
    return view[tuple(slice(None, None, step) for step in (*strides, *dilations))]


def lu_factor(a: Any) -> tuple[Any, ...]:
    """Both triangles in one matrix, the row that each step swapped in, and the resulting order of
    the rows.
    """
    if a.ndim > 2:
        return tuple(map(np.array, zip(*map(lu_factor, a))))
    a, pivots, order = a.copy(), np.zeros(min(a.shape), np.int32), np.arange(len(a), dtype=np.int32)
    for k in range(len(pivots)):
        pivots[k] = row = k + int(np.argmax(np.abs(a[k:, k].real) + np.abs(a[k:, k].imag)))
        a[[k, row]], order[[k, row]] = a[[row, k]], order[[row, k]]
        a[k + 1 :, k] /= a[k, k] or 1
        a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :])
    return a, pivots, order


def permutation(pivots: Any, size: int) -> Any:
    if pivots.ndim > 1:
        return np.array([permutation(row, size) for row in pivots])
    order = np.arange(size, dtype=np.int32)
    for k, row in enumerate(pivots):
        order[k], order[row] = order[row], order[k]
    return order


def solve_triangular(a: Any, b: Any, is_lower: bool, has_unit_diagonal: bool) -> Any:
    x, size = b.copy(), a.shape[-1]
    for k in range(size) if is_lower else reversed(range(size)):
        known = slice(k) if is_lower else slice(k + 1, size)
        x[..., k, :] -= (a[..., k : k + 1, known] @ x[..., known, :])[..., 0, :]
        if not has_unit_diagonal:
            x[..., k, :] /= a[..., k, k, None]
    return x


def solve_tridiagonal(lower: Any, diagonal: Any, upper: Any, b: Any) -> Any:
    if b.ndim > 2:
        return np.array(list(map(solve_tridiagonal, lower, diagonal, upper, b)))
    return np.linalg.solve(np.diag(diagonal) + np.diag(lower[1:], -1) + np.diag(upper[:-1], 1), b)


def solve_sparse(rows: Any, columns: Any, data: Any, b: Any) -> Any:
    from scipy import sparse
    from scipy.sparse import linalg

    return linalg.splu(sparse.csc_array((data, (rows, columns)), (len(b), len(b)))).solve(b)
