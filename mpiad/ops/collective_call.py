"""What the collective calls have in common."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from mpiad import rules
from mpiad.errors import Error, located
from mpiad.ops.arguments import as_array, context_of
from mpiad.ops.requests import Delivery, Request, wait
from mpiad.rules import BlockShapes, Collective
from mpiad.runtime.mpi import MPI

P = ParamSpec("P")
Comm = MPI.Comm | None

# The kinds of dtype that each operator takes.
_OPERATORS = {
    **dict.fromkeys(("SUM", "PROD"), "iufc"),
    **dict.fromkeys(("MAX", "MIN"), "iuf"),
    **dict.fromkeys(("LAND", "LOR", "LXOR"), "biu"),
    **dict.fromkeys(("BAND", "BOR", "BXOR"), "iu"),
}


class Call:
    """A call being put together. Its data travel flat."""

    def __init__(self, x: ArrayLike, comm: Comm) -> None:
        self.context, self.x = context_of(comm), as_array(x)
        self.rank, self.size = self.context.comm.rank, len(self.context.comm.members)
        # MPI has no portable type for the short floats, and any adjoint may have to add them up.
        is_short = rules.is_differentiable(self.x.dtype) and self.x.dtype.itemsize < 4
        self.data = (self.x.astype(np.float32) if is_short else self.x).ravel()
        self.layout = BlockShapes(self.x.shape[1:])

    @staticmethod
    def joining(
        sendbufs: Any, recvbufs: Any, comm: Comm
    ) -> tuple["Call", list[int], tuple[tuple[int, ...], ...]]:
        """A call on several arrays, then their sizes and the shapes to receive."""
        if not isinstance(sendbufs, Sequence) or not isinstance(recvbufs, Sequence):
            raise Error(
                located("sendbufs and recvbufs must be lists, with an array for each peer.")
            )
        sent, likes = list(map(as_array, sendbufs)), list(map(as_array, recvbufs))
        dtypes = {array.dtype for array in (*sent, *likes)} or {jnp.result_type(float)}
        if len(dtypes) > 1:
            raise Error(located("The arrays must all have one dtype. Make a call for each dtype."))
        call = Call(
            jnp.concatenate([jnp.zeros(0, *dtypes), *(array.ravel() for array in sent)]), comm
        )
        call.layout = BlockShapes()
        return call, [array.size for array in sent], tuple(like.shape for like in likes)

    def op(self, op: MPI.Op) -> str:
        name = next(
            (name for name in _OPERATORS if isinstance(op, MPI.Op) and op == getattr(MPI, name)),
            None,
        )
        if name is None:
            raise Error(located(f"op must be one of MPI.{', MPI.'.join(_OPERATORS)}."))
        if self.data.dtype.kind not in _OPERATORS[name]:
            raise Error(
                located(
                    f"MPI.{name} does not apply to {self.x.dtype}. Convert the array with astype."
                )
            )
        return name

    def root(self, root: Any) -> int:
        if not isinstance(root, int | np.integer) or not 0 <= root < self.size:
            raise Error(
                located(f"root must be a plain integer from 0 to {self.size - 1}, and is {root!r}.")
            )
        return int(root)

    def counts(self, counts: Any, neighbours: int | None = None) -> tuple[int, ...]:
        peers, kind = (self.size, "ranks") if neighbours is None else (neighbours, "neighbours")
        try:
            rows = tuple(map(operator.index, counts))
        except TypeError:
            rows = (-1,)
        if len(rows) != peers or min(rows, default=0) < 0:
            raise Error(
                located(
                    f"Expected a count for each of {peers} {kind}, as plain integers: got"
                    f" {counts!r}."
                )
            )
        return rows

    def require_rows(self, rows: int) -> None:
        if self.x.shape[:1] != (rows,):
            raise Error(
                located(
                    f"The array's first axis must have length {rows} here, and its shape is"
                    f" {self.x.shape}."
                )
            )

    def elements(self, rows: Sequence[int]) -> tuple[int, ...]:
        return tuple(count * math.prod(self.x.shape[1:]) for count in rows)

    def post(
        self,
        collective: Collective,
        shape: tuple[int, ...] | None,
        blocks: Any = None,
        pieces: Any = None,
    ) -> Request:
        """On a rank whose `shape` is None, the result is `x`."""
        data, collective = (
            self.data[: sum(collective.send)],
            collective._replace(shapes=self.layout),
        )
        handle, delivery = (
            rules.icollective(self.context, data, collective),
            Delivery(collective, shape, self.x.dtype, blocks, pieces),
        )
        return Request(
            handle, data, self.context.comm, data.dtype, delivery, self.x if shape is None else None
        )


def blocking(post: Callable[P, Request]) -> Callable[P, Any]:
    @functools.wraps(post)
    def call(*args: P.args, **kwargs: P.kwargs) -> Any:
        return wait(post(*args, **kwargs))

    call.__name__ = call.__qualname__ = post.__name__.removeprefix("i")
    return call
