"""From the arguments of a collective call to its post.

The call's row in `mpi_table` says how its array divides into blocks, which ranks get a result, and
whether it takes a root and an operator.
"""

import functools
import math
import operator
import re
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, ParamSpec

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from mpiad import rules
from mpiad.errors import Error, located
from mpiad.mpi_table import KINDS
from mpiad.ops.arguments import OptionalComm, as_array, context_of
from mpiad.ops.operators import OwnReduction, is_the_users
from mpiad.ops.requests import Delivery, Request, wait
from mpiad.rules import BlockShapes, Collective
from mpiad.runtime.mpi import MPI
from mpiad.typing import Shape

P = ParamSpec("P")

_is_blocking = ContextVar("is_blocking", default=False)  # Whether a wait will follow the post.

# The kinds of dtype that each operator takes.
_OPERATORS = {
    **dict.fromkeys(("SUM", "PROD"), "iufc"),
    **dict.fromkeys(("MAX", "MIN"), "iuf"),
    **dict.fromkeys(("LAND", "LOR", "LXOR"), "biu"),
    **dict.fromkeys(("BAND", "BOR", "BXOR"), "iu"),
}


class PendingCollective:
    """A call that is being put together. It checks its arguments, and its data travel flat."""

    def __init__(self, x: ArrayLike, comm: OptionalComm) -> None:
        self.context = context_of(comm)
        self.x = as_array(x)
        self.rank = self.context.comm.rank
        self.size = len(self.context.comm.members)
        # MPI has no portable type for the short floats, and any adjoint may have to add them up.
        is_short = rules.is_differentiable(self.x.dtype) and self.x.dtype.itemsize < 4
        self.data = (self.x.astype(np.float32) if is_short else self.x).ravel()
        self.shapes = BlockShapes(self.x.shape[1:])

    @staticmethod
    def joining(
        sendbufs: object, recvbufs: object, comm: OptionalComm
    ) -> tuple["PendingCollective", list[int], tuple[Shape, ...]]:
        """A call on several arrays, then their sizes and the shapes to receive."""
        if not isinstance(sendbufs, Sequence) or not isinstance(recvbufs, Sequence):
            text = "sendbufs and recvbufs must be lists, with an array for each peer."
            raise Error(located(text))
        sent = list(map(as_array, sendbufs))
        likes = list(map(as_array, recvbufs))
        dtypes = {array.dtype for array in (*sent, *likes)} or {jnp.result_type(float)}
        if len(dtypes) > 1:
            raise Error(located("The arrays must all have one dtype. Make a call for each dtype."))
        joined = jnp.concatenate([jnp.zeros(0, *dtypes), *(array.ravel() for array in sent)])
        call = PendingCollective(joined, comm)
        call.shapes = BlockShapes()
        return call, [array.size for array in sent], tuple(like.shape for like in likes)

    def op(self, op: object) -> str:
        """MPI's name for the operator."""
        names = (name for name in _OPERATORS if isinstance(op, MPI.Op) and op == getattr(MPI, name))
        name = next(names, None)
        if name is None:
            text = f"op must be one of MPI.{', MPI.'.join(_OPERATORS)}, or from MPI.Op.Create."
            raise Error(located(text))
        if self.data.dtype.kind not in _OPERATORS[name]:
            text = f"MPI.{name} does not apply to {self.x.dtype}. Convert the array with astype."
            raise Error(located(text))
        return name

    def root(self, root: object) -> int:
        if not isinstance(root, int | np.integer) or not 0 <= root < self.size:
            text = f"root must be a plain integer from 0 to {self.size - 1}, and is {root!r}."
            raise Error(located(text))
        return int(root)

    def counts(self, counts: Any, neighbours: int | None = None) -> tuple[int, ...]:
        """A count for each rank, or for each of so many neighbours."""
        peers, noun = (self.size, "ranks") if neighbours is None else (neighbours, "neighbours")
        try:
            rows = tuple(map(operator.index, counts))
        except TypeError:
            rows = (-1,)
        if len(rows) != peers or min(rows, default=0) < 0:
            text = f"Expected a count for each of {peers} {noun}, as plain integers"
            raise Error(located(f"{text}: got {counts!r}."))
        return rows

    def require_rows(self, rows: int) -> None:
        if self.x.shape[:1] != (rows,):
            text = f"The array's first axis must have length {rows} here"
            raise Error(located(f"{text}, and its shape is {self.x.shape}."))

    def elements(self, rows: Sequence[int]) -> tuple[int, ...]:
        """Counts of rows as counts of elements."""
        width = math.prod(self.shapes.row or ())
        return tuple(count * width for count in rows)

    def post(
        self,
        collective: Collective,
        shape: Shape | None,
        blocks: tuple[tuple[int, int | None], ...] | None = None,
        arrays: tuple[Shape, ...] | None = None,
        reduction: OwnReduction | None = None,
    ) -> Request:
        """Post the call. The other arguments are as in `Delivery`; without a shape it gives `x`."""
        data = self.data[: sum(collective.send)]
        is_blocking = _is_blocking.get() and collective.dual is None
        collective = collective._replace(shapes=self.shapes, is_blocking=is_blocking)
        handle = rules.icollective(self.context, data, collective)
        delivery = Delivery(collective, shape, self.x.dtype, blocks, arrays, reduction)
        fallback = self.x if shape is None else None
        return Request(handle, data, self.context.comm, data.dtype, delivery, fallback)

    def post_gathering(self, call: Collective, shape: Shape | None, op: MPI.Op) -> Request:
        """Post the gather that stands for a reduction with the user's operator."""
        combined = len(range(self.size)[call.row.combined(self.rank)])
        cut = range(sum(call.send))[call.cut(self.context.comm)]
        reduction = OwnReduction(op, op.handle, self.size, combined, cut, self.context.site)
        self.shapes = BlockShapes(self.x.shape)
        gathering = call.gathering(self.context.comm)
        if call.row.only_root:
            gathering = gathering._replace(kind="gather", root=call.root).on_rank(self.rank)
        return self.post(gathering, shape, reduction=reduction)


def post(kind: str, x: ArrayLike, comm: OptionalComm, **given: Any) -> Request:
    """Post a collective in which each rank's block has one length, which all ranks know.

    `given` has the user's `root` and `op` if the collective takes them, and may have `counts`. With
    counts, a block is so many rows of an array. Without, it is one row of an array that has a block
    for each rank, or else a whole array.
    """
    row, call = KINDS[kind], PendingCollective(x, comm)
    has_counts = "counts" in given
    counts = call.counts(given["counts"]) if has_counts else (1,) * call.size
    root = call.root(given["root"]) if row.only_root else 0
    if row.sends == "each" and row.sends_on(call.rank, root):
        call.require_rows(sum(counts))
    elif has_counts:
        call.require_rows(counts[call.rank])
    else:
        call.shapes = BlockShapes(call.x.shape)
    is_own = is_the_users(given.get("op"))
    op = call.op(given["op"]) if row.combines and not is_own else "SUM"

    each = call.elements(counts)
    blocks = {"each": each, "one": (each[call.rank],)}
    collective = Collective(kind, blocks[row.sends], blocks[row.receives], op, root)
    shape = call.shapes.row or ()
    if row.receives == "each":
        shape = (sum(counts), *shape)
    elif has_counts:
        shape = (counts[call.rank], *shape)
    delivered = shape if row.receives_on(call.rank, root) else None
    if is_own:
        return call.post_gathering(collective, delivered, given["op"])
    return call.post(collective.on_rank(call.rank), delivered)


def blocking(start: Callable[P, Request]) -> Callable[P, Any]:
    """The blocking form of a call: the same arguments and documentation, and then a wait."""

    @functools.wraps(start)
    def call(*args: P.args, **kwargs: P.kwargs) -> Any:
        token = _is_blocking.set(True)
        try:
            request = start(*args, **kwargs)
        finally:
            _is_blocking.reset(token)
        return wait(request)

    call.__name__ = call.__qualname__ = start.__name__.removeprefix("i")
    text = (start.__doc__ or "").replace("Returns a request for ", "Returns ")
    call.__doc__ = re.sub(r"ops\.wait\(ops\.i(.*)\)", r"ops.\1", text)
    return call
