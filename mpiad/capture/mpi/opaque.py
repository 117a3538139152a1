"""MPI calls that are not replayed: the memory that they reach, and its record in the shadow."""

import contextlib
import ctypes
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from numpy import ndarray

from mpiad.capture.memory.buffers import SCALAR_TYPES, TRACKED_DTYPES, origin
from mpiad.capture.memory.reach import reachable
from mpiad.capture.mpi import payloads
from mpiad.capture.session import Call, Session
from mpiad.runtime import specs
from mpiad.runtime.mpi import MPI
from mpiad.runtime.specs import BufferPart
from mpiad.trace.tape import Value

BUFFER = (
    "{} is given active data in a buffer that mpiad cannot follow.\n"
    "Use NumPy arrays, not addresses, "
    "with one precision on both sides and a datatype that fits it.\n"
    "A structured array needs np.dtype(..., align=True) and one dtype for its floats, "
    "and must be no recarray.\n"
    "If the data should count as fixed, wrap it in mpiad.constant(...)."
)


def behind(arguments: Iterable[object], blocks: Iterable[BufferPart] = ()) -> list[object]:
    """A call's arguments, and the memory that its datatypes reach by address."""
    things, blocks = list(arguments), list(blocks)
    for spec in things:
        if isinstance(spec, list | tuple):
            with contextlib.suppress(*payloads.UNPARSED):
                blocks += specs.blocks(spec)
    for block in blocks:
        with contextlib.suppress(*payloads.UNPARSED):
            things += _reached(block)
    return things


def _reached(block: BufferPart) -> list[ndarray]:
    """The memory of a block that an address or a derived datatype may take outside its array."""
    if not block.length or (block.datatype.is_predefined and not specs.is_address(block.memory)):
        return []
    base = 0 if specs.is_bottom(block.memory) else MPI.Get_address(block.memory)
    spans = _spans(block.datatype, block.length, base + block.start)
    return [_alias(start, end) for start, end in spans if start > 0]


def _spans(datatype: MPI.Datatype, count: int, start: int) -> list[tuple[int, int]]:
    """Ranges of addresses, each in one allocation.

    Only a datatype with displacements in bytes joins several.
    """
    if not count or not datatype.size:
        return []
    if datatype.is_predefined:
        return [(start, start + count * datatype.extent)]
    with payloads.members(datatype) as members:
        spans = [span for type, n, place in members for span in _spans(type, n, start + place)]
    if not members:
        spans = [(start + datatype.true_lb, start + datatype.true_ub)]
    last = (count - 1) * datatype.extent
    return [(low + min(0, last), high + max(0, last)) for low, high in spans]


def _alias(start: int, end: int) -> ndarray:
    """An array over these addresses, which is never read. The shadow finds memory by address."""
    return np.frombuffer(memoryview((ctypes.c_char * (end - start)).from_address(start)), np.uint8)


def arrays(things: Iterable[object]) -> Iterator[ndarray]:
    """The writable memory behind the things."""
    for thing in reachable(things, through_functions=False):
        if type(thing) is MPI.buffer:
            if isinstance(thing.obj, ndarray):
                yield thing.obj
            elif thing.address and not thing.readonly:
                yield _alias(thing.address, thing.address + max(1, thing.nbytes))
        elif isinstance(thing, ndarray):
            if thing.flags.writeable and not thing.dtype.hasobject:
                yield thing
        elif type(thing) not in SCALAR_TYPES and not isinstance(thing, memoryview | MPI.Win):
            with contextlib.suppress(*payloads.UNPARSED):
                if (array := np.frombuffer(thing, np.uint8)).flags.writeable:
                    yield array


def overwrite(
    session: Session, things: Sequence[object], reason: str, causes: Sequence[Value] = ()
) -> None:
    """Note that data that depends on the causes has just been stored somewhere in the things."""
    for array in arrays(things):
        cause = session.shadow.cause(array)
        every = [*causes, cause] if cause else list(causes)
        if every:
            if array.dtype in TRACKED_DTYPES:
                session.lose(array, every, reason)
            elif cause or array.dtype.kind in "fcV" or array.itemsize == 1:
                session.shadow.obscure(array, every)


def settle(session: Session, call: Call, things: Sequence[object], reason: str) -> None:
    """Refuse active data in the things.

    Other data may be tracked too, and the call may have made its record stale.
    """
    causes = session.causes(things)
    session.refuse(call, causes, reason)
    for array in arrays(things) if causes else ():
        if cause := session.shadow.cause(array):
            owner = origin(array)[0]
            if owner.dtype in TRACKED_DTYPES:
                session.shadow.write(owner, session.tape.constant(owner))
            else:
                session.shadow.obscure(array, [cause])


def run(session: Session, call: Call, things: Sequence[object], reason: str) -> object:
    """Run a call that is not replayed, and refuse active data in the things.

    Another rank may get the data, so marking it as lost here would not be enough.
    """
    result = call.run()
    complete = settling(session, call, things, reason)
    return session.log.keep(result, complete) if isinstance(result, MPI.Request) else result


def settling(
    session: Session, call: Call, things: Sequence[object], reason: str
) -> Callable[..., None]:
    """Settle now, and return what does so again when a request completes."""
    settle(session, call, things, reason)
    return lambda *_: settle(session, call, things, reason)
