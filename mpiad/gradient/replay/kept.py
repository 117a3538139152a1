"""One recording that is kept, with all that must hold for it to stand for a later call."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mpiad.capture import Diary, outside
from mpiad.gradient.arguments import Invocation
from mpiad.gradient.front_ends import Captured, Returned, side_of
from mpiad.runtime.group import Group
from mpiad.typing import Array


def signature(group: Group, invocation: Invocation) -> object:
    """All that a recording takes from the differentiated arguments, other than their values."""
    kinds = tuple([(type(x), np.shape(x), np.result_type(x), _order(x)) for x in invocation.leaves])
    return (
        group,
        group.failures,
        invocation.structure,
        invocation.argnums,
        invocation.has_aux,
        kinds,
    )


def _order(leaf: object) -> tuple[int, ...]:
    """The order of an array's axes in memory, which the program may see."""
    if not isinstance(leaf, np.ndarray):
        return ()
    return tuple(sorted(range(leaf.ndim), key=leaf.strides.__getitem__))


@dataclass
class Trace:
    number: int  # The same on all ranks.
    signature: object
    snapshot: outside.Snapshot
    testimony: outside.Testimony
    captured: Captured  # Its inputs begin with the constants.
    replays: int = 0
    strays: int = 0  # How many calls in a row have tried it, and taken another path.
    is_joined: bool = False
    nbytes: int = field(init=False)  # The memory that it holds.

    def __post_init__(self) -> None:
        self._weigh()

    @staticmethod
    def of(
        number: int,
        signature: object,
        snapshot: outside.Snapshot,
        testimony: outside.Testimony,
        captured: Captured,
    ) -> "Trace":
        """Make a trace of a recording that has passed all its checks."""
        kept = replace(
            captured,
            real=None,
            aux=captured.replayed_aux or (lambda results: None),
            is_replayed=True,
        )
        kept.inputs = _on_the_device(kept)
        return Trace(number, signature, snapshot, testimony, kept)

    def _weigh(self) -> None:
        captured = self.captured
        constants = sum(x.nbytes for x in captured.inputs if x is not None)
        tapes = captured.program.nbytes + (captured.probe.chain.nbytes if captured.probe else 0)
        self.nbytes = self.snapshot.nbytes + constants + tapes

    def difference(self, signature: object, survey: outside.Survey) -> tuple[str, list[int]]:
        """Why the trace does not stand for this call, or the empty string if it does.

        The second result numbers the survey's memories that have changed, if nothing else has.
        """
        if signature != self.signature:
            return "The differentiated arguments have other shapes or types", []
        if (name := self.snapshot.other_name(survey)) is not None:
            return f"`{name}` has changed", []
        if (subject := self.testimony.other_answer()) is not None:
            return f"`{subject}` has changed", []
        changed = self.snapshot.changed(survey)
        if not changed:
            return "", []
        first = list(survey.memories.values())[changed[0]]
        return f"`{first.label}` has changed", changed

    def need_to_run(self, survey: outside.Survey) -> str:
        """Why a replay does not do all that the function would, if it does not.

        A survey that trusts skips output.
        """
        testimony = self.testimony
        if testimony.keeps_state:
            return f"The function writes to `{testimony.keeps_state}`"
        if self.captured.replayed_aux is None:
            return "The auxiliary data is more than a few numbers and arrays"
        if survey.trusts:
            return ""
        if testimony.output:
            return f"The function has effects, as at {testimony.output}"
        if testimony.keeps_records or not self.snapshot.has_same_aside(survey):
            return "The function may store or show something that it does not compute with"
        if outside.are_warnings_errors():
            return "Warnings about floating-point numbers are errors"
        return ""

    def improve(self, budget: float) -> None:
        """Join blocks into array tapes, and make all of them one jaxpr once that repays it."""
        captured, given = self.captured, self.captured.given
        if not self.is_joined:
            captured.program.join(dict(enumerate(captured.inputs[given:], given)), budget)
            if captured.probe and (captured.probe.has_loops or captured.probe.has_ties):
                captured.probe.join(given, budget)
            self.is_joined = True
            self._weigh()
        if captured.as_one_jaxpr and (recording := captured.as_one_jaxpr(self.replays + 1)):
            self.captured = captured.with_program(recording)
            self.captured.inputs = _on_the_device(self.captured)
            self._weigh()

    def replay(
        self,
        group: Group,
        invocation: Invocation,
        survey: outside.Survey,
        run: Callable[[Diary | None], Returned] | None,
    ) -> Captured:
        """The recording with this call's inputs. Collective.

        `run` runs the function itself, if that has to be done too.
        """
        arrays, captured = outside.arrays(survey), self.captured
        given: list[Array] = [
            *map(np.asarray, invocation.leaves),
            *(np.array(arrays[n]) for n in self.snapshot.variables),
        ]
        inputs = [*given, *captured.inputs[len(given) :]]
        return replace(
            captured, inputs=inputs, run=run, side=side_of(group, invocation, given, captured.probe)
        )


def _on_the_device(captured: Captured) -> list[Any]:
    """The constants, with blanks before them."""
    with captured.semantics():
        return [None] * captured.given + captured.program.placed(captured.inputs[captured.given :])
