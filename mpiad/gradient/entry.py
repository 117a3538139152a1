"""What each public function does first: check its call, and list what the ranks must agree on."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

from mpiad.errors import Error, located
from mpiad.gradient import arguments
from mpiad.gradient.agreement import Options
from mpiad.gradient.arguments import Invocation, Objective
from mpiad.gradient.replay.statistics import Statistics
from mpiad.gradient.replicated import Item
from mpiad.runtime.group import Group
from mpiad.runtime.mpi import MPI
from mpiad.typing import UserFunction

# What `mpiad.stats` shows for a function that mpiad has made.
statistics = WeakKeyDictionary[UserFunction, Statistics]()


def check_callable(fn: object) -> None:
    if not callable(fn):
        raise Error(
            located(f"Expected a function, and got a {type(fn).__name__}. Write mpiad.grad(fn)(x).")
        )


def invocation(
    comm: MPI.Comm | None,
    fn: UserFunction,
    args: Sequence[object],
    kwargs: dict[str, object],
    argnums: Sequence[int],
    replicated: Sequence[Item] = (),
    has_aux: bool = False,
    memory: float | None = None,
) -> tuple[Group, Invocation]:
    """Check and flatten the arguments, so that a fault on one rank is an error on all."""
    arguments.refuse_transformations()
    group = Group.of(comm)
    with group.together():
        check_callable(fn)
        call = Invocation.of(fn, args, kwargs, argnums, replicated, has_aux, memory)
        return group, call.in_its_dialect()


def options(
    call: str, objective: Objective, shared: Sequence[Item] | None, args: Sequence[object]
) -> Options:
    """What the ranks must agree on, under the names that an error gives it."""
    replicated = shared and {
        item + len(args) * (item < 0) if isinstance(item, int) else item for item in shared
    }
    return {"the call": call, "objective=": objective, "replicated=": replicated}
