"""What stands for the native library on one rank of the model: the primitives, and the tapes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jax.typing import ArrayLike

from mpiad.errors import Error
from mpiad.mpi_table import MODES
from mpiad.rules import Context
from mpiad.verifier.mpi import Process
from mpiad.verifier.programs.requests import ModelRequests, RankTable


@dataclass
class _StoredLoop:
    """What one run of a while loop has stored. There is no budget here, so it all stays."""

    records: list[list[ArrayLike]] = field(default_factory=list)  # By iteration.
    due: int = 0  # The iteration that is read next.


class Runtime:
    def __init__(self, process: Process) -> None:
        self.table = RankTable(process)
        self._loops: dict[int, list[_StoredLoop]] = {}  # By tape.
        # For each gather in turns, by its tape and request, the blocks that are still to be taken.
        self._turns: dict[tuple[int, int], list[np.ndarray]] = {}

    def open_tape(self, tape: int) -> None:
        self.table.open_tape(tape)
        self._loops[tape] = []

    def close_tape(self, tape: int) -> None:
        self.table.close_tape(tape)
        del self._loops[tape]

    def settle(self, tape: int) -> None:
        """End a sweep in either direction. Tape 0 has the sends that no sweep made."""
        self.table.end_sweep(tape)

    def call(self, name: str, tape: Any, *operands: Any, **params: Any) -> list[ArrayLike]:
        """Run the primitive of `rules` that has this name, and return its results."""
        results = self._results(name, int(tape), operands, params)
        return [np.int32(result) if isinstance(result, int) else result for result in results]

    def _results(
        self, name: str, tape: int, operands: Sequence[Any], params: dict[str, Any]
    ) -> Sequence[ArrayLike]:
        context = Context(params["comm"], params["site"], tape, params["adjoint"])
        requests = ModelRequests(lambda: self.table, context, params["dtype"])
        match name, operands:
            case "isend", (x, dest, tag, reverses):
                mode = MODES[params["mode"]]
                number = requests.isend(tape, x, int(dest), int(tag), mode, int(reverses))
                return _request(number, reverses)
            case "irecv", (like, source, tag, reverses):
                number = requests.irecv(tape, np.size(like), int(source), int(tag), int(reverses))
                return _request(number, reverses)
            case "icollective", (x, reverses):
                whole = params["collective"].at_once(context.comm)
                number = requests.icollective(tape, x, whole, int(reverses))
                return _request(number, reverses)
            case "wait_send", (request,):
                posted = requests.complete_send(tape, int(request))
                return [posted.peer, posted.tag]
            case "wait_recv", (request, old):
                result = np.array(old, params["dtype"], order="C")
                posted = requests.complete_receive(tape, int(request), result)
                return [result, posted.peer, posted.tag, posted.size // result.itemsize]
            case "wait_collective", (request, _) if params["collective"].in_turns:
                key = tape, int(request)
                if key not in self._turns:
                    gathered = requests.wait_collective(*key)
                    self._turns[key] = np.split(gathered, len(context.comm.members))
                blocks = self._turns[key]
                return [blocks.pop(0)] if blocks[1:] else self._turns.pop(key)
            case "wait_collective", (request, _):
                return [requests.wait_collective(tape, int(request))]
            case "ready", (numbers,):
                return [requests.ready(tape, np.asarray(numbers).tolist(), params["blocks"])]
            case "probe", (source, tag):
                *found, size = requests.probe(tape, int(source), int(tag), params["blocks"])
                return [*found, size // params["dtype"].itemsize]
            case "drop", (request,):
                requests.drop(tape, int(request))
                return []
            case "require", (condition,):
                if not condition:
                    raise Error(params["text"])
                return []
            case "store", (iteration, *record, loop, _):
                is_seek = params["lasting"] is None
                return [self._store(tape, int(loop), int(iteration), None if is_seek else record)]
            case "load", (loop,):
                return self._load(tape, int(loop))[: len(params["types"])]
        raise NotImplementedError(f"The verifier has no model of the primitive {name}.")

    def _store(self, tape: int, number: int, iteration: int, record: list[ArrayLike] | None) -> int:
        """Add a record and return the loop's number, or else go to the iteration and return it."""
        loops = self._loops[tape]
        if number < 0:
            number = len(loops)
            loops.append(_StoredLoop())
        loops[number].due = iteration
        if record is None:
            return iteration
        loops[number].records.append(record)
        return number

    def _load(self, tape: int, number: int) -> list[ArrayLike]:
        """Whether an earlier record follows, and then the record that is due."""
        loop = self._loops[tape][number]
        record = loop.records[loop.due]
        loop.due -= 1
        return [int(loop.due >= 0), *record]


def _request(number: int, reverses: int) -> list[int]:
    """The results of a post in a jaxpr, where an adjoint returns the negative request."""
    return [-number if reverses > 0 else number]
