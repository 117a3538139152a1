"""What takes the place of `runtime/requests.py` on the model, for the blocks that NumPy runs."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mpiad.rules import MODES, Collective, Context
from mpiad.verifier.programs.runtime import Runtime


class Requests:
    def __init__(self, runtime: Callable[[], Runtime], context: Context, dtype: np.dtype) -> None:
        self._runtime, self._context, self._dtype = runtime, context, dtype

    def isend(
        self,
        tape: int,
        x: Any,
        dest: int = 0,
        tag: int = 0,
        mode: str = "standard",
        reverses: int = 0,
    ) -> int:
        return self._post(
            "isend",
            tape,
            reverses,
            x,
            *self._envelope(tape, reverses, dest, tag),
            mode=MODES.index(mode),
        )

    def irecv(
        self, tape: int, count: int = 0, source: int = 0, tag: int = 0, reverses: int = 0
    ) -> int:
        return self._post(
            "irecv", tape, reverses, np.empty(count), *self._envelope(tape, reverses, source, tag)
        )

    def icollective(self, tape: int, rows: Any, collective: Collective, reverses: int = 0) -> int:
        return self._post("icollective", tape, reverses, rows, collective=collective)

    def wait_send(self, tape: int, request: int) -> None:
        self._call("wait_send", tape, request < 0, request)

    def wait_recv(self, tape: int, request: int, shape: tuple[int, ...]) -> Any:
        return self._call("wait_recv", tape, request < 0, request, np.zeros(shape, self._dtype))[0]

    def wait_collective(self, tape: int, request: int, shape: tuple[int, ...]) -> Any:
        return self._call("wait_collective", tape, request < 0, request, None, collective=None)[
            0
        ].reshape(shape)

    def _envelope(self, tape: int, reverses: int, peer: int, tag: int) -> tuple[int, int]:
        """An adjoint has that of the message that it reverses."""
        message = self._runtime().tapes[tape].messages[reverses] if reverses else None
        return (message.peer, message.tag) if message else (peer, tag)

    def _post(self, name: str, tape: int, reverses: int, *operands: Any, **params: Any) -> int:
        return abs(int(self._call(name, tape, bool(reverses), *operands, reverses, **params)[0]))

    def _call(
        self, name: str, tape: int, is_adjoint: bool, *operands: Any, **params: Any
    ) -> Sequence[Any]:
        params |= {
            "comm": self._context.comm,
            "site": self._context.site,
            "adjoint": is_adjoint,
            "dtype": self._dtype,
        }
        return self._runtime().call(name, tape, *operands, **params)
