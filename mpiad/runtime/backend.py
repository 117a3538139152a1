"""Where the verifier steps in: it runs mpiad's own code on a model of MPI, and may run many ranks
in one process.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, ClassVar, Generic, Protocol, TypeVar

from mpiad.runtime.mpi import MPI

T = TypeVar("T")


class Model(Protocol):
    """What the running rank has in the place of the native library, of XLA's custom calls and of
    polling.
    """

    def call(self, name: str, *args: Any) -> int: ...

    def text(self) -> str: ...

    def completes(self, request: MPI.Request) -> bool:
        """Wait, but only for as long as another rank can go on."""

    def compile(
        self, function: Callable[..., Any], shapes: tuple[Any, ...]
    ) -> Callable[..., Any]: ...

    def programs(self) -> OrderedDict[Hashable, Any]:
        """Where to keep what `compile` has made, which the real ranks must not run."""


model: Model | None = None


class PerRank(Generic[T]):
    """For a rank's state in a module.

    Simulated ranks share the modules, and each has its own `value`.
    """

    every: ClassVar[list["PerRank[Any]"]] = []

    def __init__(self, initial: Callable[[], T]) -> None:
        self.initial, self.value = initial, initial()
        PerRank.every.append(self)
