"""The trace cache, which decides whether a call is recorded or replayed.

A *trace* is a recording that is kept. Before each call, every rank surveys what the function can
reach, and lists the traces that would stand for the call. The ranks then vote: a trace is replayed
only if all of them list it, and otherwise all record. So nothing depends on their caches being
alike. If a replay fails a guard or a check, the call starts again without that trace. A trace whose
guard has failed stays for a while, since a trip count or a branch often goes back to what it was.

A recording that is not to be kept may be *unwound* (`capture/lower/unwinding.py`), once an earlier
one has shown that blocks would hardly repeat. That one also teaches it what to save.
"""

import sys
import time
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from mpiad.capture import Diary, Lesson, entry_of, outside, package_of
from mpiad.capture.outside import Obstacle, Snapshot, Survey, Witness
from mpiad.errors import Error, located
from mpiad.gradient import audit
from mpiad.gradient.agreement import Options
from mpiad.gradient.arguments import Invocation
from mpiad.gradient.evaluation import Evaluation
from mpiad.gradient.front_ends import Captured, Returned, capture, record, run_plainly
from mpiad.gradient.replay import races
from mpiad.gradient.replay.kept import Trace, signature
from mpiad.gradient.replay.statistics import Statistics
from mpiad.runtime import backend, progress, settings
from mpiad.runtime.arrivals import Muting
from mpiad.runtime.garbage import (
    MOST_YOUNG_OBJECTS,
    catch_up,
    collect_imports,
    rare_full_collections,
)
from mpiad.runtime.group import Group
from mpiad.runtime.startup import memory_share
from mpiad.tables import Recent
from mpiad.typing import UserFunction

T = TypeVar("T")

_MOST_TRACES, _SHARE_OF_MEMORY = 32, 0.25
_MOST_SPARE = 4  # Caches that wait for the next gradient function of the same code.
_PATIENCE, _LONGEST_PAUSE = 4, 32  # In calls that were recorded in a row.
_MOST_TRIED = 3  # Traces in one call. Each that fails costs a forward sweep.
_MOST_STRAYS = 3  # A trace that has failed so often in a row is dropped.
_BYTES_A_SECOND = 250e6  # So much may be compared for each second that a recording takes.
_QUICK_SECONDS = 0.05
_MANY_GUARDED = 1000  # So many entries of masks and indices are unlikely to stay as they are.
_SURE_TO_CHANGE = 20_000  # Likewise, and not worth a try if the shapes follow them.
_MANY_SHAPES = 16  # Among the constants, which include those masks and indices.
_NEW_SHAPES = "Masks or indices give the arrays new shapes on nearly every step"
_UNWOUND = ("grad", "vjp")
_UNGUARDABLE = (
    "What happens here depends on the arguments or the clock in a way that a replay could not check"
)

_spare = Recent[tuple[object, str, bool], "Traces"](_MOST_SPARE)
_numbers = [0]  # The least that no trace of this process has had.


class _Vote(NamedTuple):
    """One rank's view of how a call can be served."""

    # The traces that stand for the call, each with why the function must run too, if it must.
    traces: dict[int, str]
    reason: str  # Why none does.
    may_keep: bool  # Whether a new recording should be kept.
    number: int  # The least that such a trace could have.
    has_lesson: bool = False  # Whether a recording that is not kept may be unwound.


class Traces:
    """The traces of one gradient function, and what it has learnt about keeping them."""

    def __init__(self, is_jit: bool) -> None:
        self.is_jit = is_jit
        self.hints = outside.Hints()
        self.statistics = Statistics()
        self.kept: list[Trace] = []  # The one that was used last comes first.
        self.owner: Callable[[], object] = lambda: None
        self.misses = 0  # How many calls in a row have been recorded.
        self.has_strayed = False  # Whether a guard has ever failed.
        self.takes_variables = True  # Whether arrays that change may become inputs of a trace.
        self.muting = Muting.ALL  # What the recordings' sweeps have sent just as the function did.
        self.has_spoken = False  # Whether the user has been told of an obstacle.
        self.lesson = Lesson()
        self.recording_seconds = 0.0
        self.obstacle = ""  # Why the last recording that could have been kept was not.

    @staticmethod
    def of(fn: UserFunction, call: str, is_jit: bool = False, owner: object = None) -> "Traces":
        """The cache for this function's code: a spare one whose owner is gone, or a new one.

        An optimiser's callback may make a new closure and a new gradient function every time.
        """
        key = _key(fn), call, is_jit
        traces = _spare.get(key)
        if traces is None or traces.owner() is not None:
            traces = Traces(is_jit)
        traces.owner = weakref.ref(owner) if owner else lambda: None
        _spare[key] = traces
        return traces

    @staticmethod
    def statistics_of(fn: UserFunction) -> list[Statistics]:
        return [traces.statistics for (key, _, _), traces in _spare.items() if key == _key(fn)]

    @rare_full_collections()  # Until the tape has been dropped.
    def evaluate(
        self,
        group: Group,
        invocation: Invocation,
        options: Options,
        use: Callable[[Evaluation], T],
        statistics: Statistics | None = None,
    ) -> T:
        """Record or replay the call, and return what `use` makes of it. Collective."""
        if not backend.current.may_replay:
            return use(Evaluation(group, invocation, options))
        call = _ServedCall(self, group, invocation)
        try:
            with (
                progress.shown(group.rank == 0, self.statistics.calls + 1),
                call.statistics.timing("differentiating"),
                call.until_dropped,
            ):
                return call.evaluate(options, use)
        finally:
            for each in filter(None, (self.statistics, statistics)):
                each.add(call.statistics)

    def is_worth_keeping(self) -> bool:
        """Whether to keep the next recording.

        A recording costs more if it is to be kept, so that is tried ever less often while none is
        replayed.
        """
        misses = self.misses
        return (
            misses < _PATIENCE
            or misses % _LONGEST_PAUSE == 0
            or (misses > _PATIENCE and misses.bit_count() == 1)
        )

    def keep(self, trace: Trace) -> None:
        """Put a trace first, and drop those for which there is no more room."""
        room, kept = _SHARE_OF_MEMORY * memory_share() - trace.nbytes, [trace]
        for other in self.kept:
            if other is not trace and len(kept) < _MOST_TRACES and other.nbytes <= room:
                kept.append(other)
                room -= other.nbytes
        self.kept = kept

    def drop(self, trace: Trace) -> None:
        self.kept = [other for other in self.kept if other is not trace]


@dataclass
class _ServedCall:
    """One call on its way through the cache. Its methods are collective."""

    traces: Traces
    group: Group
    invocation: Invocation

    def __post_init__(self) -> None:
        self.statistics = Statistics()
        self.until_dropped = ExitStack()  # It ends after the call's tape has.
        self._replayed: Trace | None = None
        self._made: Callable[[Captured], Trace] | None = None
        self._reason = ""  # Why the call is not merely replayed.
        self._reason_to_run = ""  # Why the function has to run beside the replay.
        self._has_run = False  # Whether the function has run beside a replay.
        self._variables: list[int] = []
        self._tried: list[int] = []  # The numbers of the traces that have failed.

    def evaluate(self, options: Options, use: Callable[[Evaluation], T]) -> T:
        traces, failures = self.traces, self.group.failures
        try:
            evaluation = Evaluation(self.group, self.invocation, options, self._source)
            result = use(evaluation)
        except (audit.GuardFailed, Error) as error:
            if (trace := self._replayed) is None:
                raise
            self._tried.append(trace.number)
            trace.strays += 1
            may_come_back = (
                isinstance(error, audit.OtherPath)
                and trace.captured.guarded < _MANY_GUARDED
                and trace.strays < _MOST_STRAYS
                and traces.misses < _PATIENCE
            )
            if not may_come_back:
                traces.drop(trace)
            if self._has_run or self.group.failures != failures:
                raise
            # The function itself shows what is wrong here, if anything is.
            self._replayed = None
            self._variables = trace.snapshot.variables
            self._reason = (
                "The arguments take the function along another path"
                if isinstance(error, audit.GuardFailed)
                else "A replay has failed a check"
            )
            traces.has_strayed = True
            if trace.captured.guarded >= _MANY_GUARDED and not trace.replays:
                traces.misses += _PATIENCE
        else:
            self._finish(evaluation)
            return result
        return self.evaluate(options, use)

    def _finish(self, evaluation: Evaluation) -> None:
        traces, statistics = self.traces, self.statistics
        if trace := self._replayed:
            trace.replays += 1
            trace.strays = 0
            trace.captured.muting = evaluation.captured.muting
            self._reason = self._reason_to_run
            traces.misses = 0
            statistics.replayed = int(not self._has_run)
            statistics.replayed_and_run = int(self._has_run)
            traces.keep(trace)  # Its array tapes may be new, and need the room of others.
        elif self.invocation.is_traced:
            statistics.traced = 1
        else:
            statistics.recorded = 1
            statistics.unwound = int(bool(evaluation.captured.in_blocks))
            traces.misses += 1
            teach, evaluation.captured.teach = evaluation.captured.teach, None
            may_unwind_next = evaluation.is_varied and not traces.is_worth_keeping()
            if teach and may_unwind_next and not evaluation.doubt:
                teach(traces.lesson)
            traces.muting = min(traces.muting, evaluation.captured.muting)
            traces.obstacle = evaluation.doubt or traces.obstacle
            if self._made and not evaluation.doubt:
                evaluation.captured.may_meet_kinks = evaluation.has_moved
                traces.keep(self._made(evaluation.captured.for_replays()))
                # Or the first replay would stop to search this recording's objects, twice.
                self.until_dropped.callback(catch_up)
                self.until_dropped.callback(collect_imports)
            evaluation.captured.freed = None  # It holds the tape, and a pullback may live long.
        if self._reason:
            statistics.reasons[self._reason] += 1

    def _source(self, group: Group, invocation: Invocation, purpose: str) -> Captured:
        """Vote, and return a replay or a new recording."""
        if invocation.is_traced:
            return capture(group, invocation, purpose)
        traces, key = self.traces, signature(group, invocation)
        with self.statistics.timing("comparing"):
            with group.together():
                is_on = settings.choice("MPIAD_REPLAY", "0", "1") != "0"
            survey = None
            vote = _Vote({}, "MPIAD_REPLAY is 0", False, 0)
            if is_on:
                if traces.kept or traces.is_worth_keeping():
                    survey = self._survey()
                vote = self._vote(key, survey)
            votes = group.gather(vote._replace(has_lesson=is_on and traces.lesson.is_of_use))
        untried = [trace for trace in traces.kept if trace.number not in self._tried]
        for trace in untried if len(self._tried) < _MOST_TRIED else ():
            if survey and all(trace.number in vote.traces for vote in votes):
                reason = self._first([vote.traces[trace.number] for vote in votes])
                if not (reason and trace.testimony.is_racy):
                    return self._replay(trace, survey, reason)
        self._reason = (
            self._reason
            or self._first([vote.reason for vote in votes])
            or "The ranks' recordings differ"
        )
        if not survey or not all(vote.may_keep for vote in votes):
            if purpose not in _UNWOUND or not all(vote.has_lesson for vote in votes):
                return self._record(purpose, None)
            self.until_dropped.enter_context(rare_full_collections(MOST_YOUNG_OBJECTS))
            return self._record(purpose, None, traces.lesson)
        number = max(vote.number for vote in votes)
        _numbers[0] = number + 1
        with self.statistics.timing("comparing"):
            variables = {*self._variables, *(survey.written() if traces.takes_variables else ())}
            snapshot = Snapshot(survey, [n for n in variables if outside.can_vary(survey, n)])
        witness = Witness(survey, snapshot)
        captured, testimony = self._record(purpose, witness), witness.testimony
        if self._can_be_kept(captured, testimony, bool(snapshot.variables), witness.seconds):
            self._made = lambda captured: Trace.of(number, key, snapshot, testimony, captured)
        return captured

    def _survey(self) -> Survey:
        invocation, traces = self.invocation, self.traces
        args = dict(enumerate(invocation.args))
        args.update(zip(invocation.argnums, invocation.structure.surroundings()))
        roots = {f"argument {position}": arg for position, arg in args.items()}
        roots |= {f"{name}=": arg for name, arg in invocation.kwargs.items()}
        roots |= {"the function": invocation.fn}
        survey = Survey(
            roots, invocation.originals, package_of(invocation.fn), traces.hints, traces.is_jit
        )
        if not survey.obstacle:
            most = max(outside.MOST_COPIED, _BYTES_A_SECOND * traces.recording_seconds)
            if outside.size(survey) > most:
                survey.obstacle = Obstacle(
                    "The arrays that the function can reach take too long to compare"
                )
            elif outside.has_messages(survey):
                survey.obstacle = Obstacle("A message was waiting when the function was called")
        return survey

    def _vote(self, key: object, survey: Survey | None) -> _Vote:
        traces = self.traces
        if survey and survey.obstacle:
            self._note(survey.obstacle, is_first=self.group.rank == 0)
        if not survey or survey.obstacle:
            return _Vote({}, traces.obstacle or "No recording has been replayed lately", False, 0)
        valid, reasons = {}, []
        for trace in traces.kept:
            reason, changed = trace.difference(key, survey)
            reasons.append(reason)
            if not reason:
                valid[trace.number] = trace.need_to_run(survey)
                self._variables = trace.snapshot.variables
            elif (
                changed
                and traces.takes_variables
                and all(outside.can_vary(survey, n) for n in changed)
            ):
                self._variables = sorted({*self._variables, *trace.snapshot.variables, *changed})
        reason = "" if valid else traces.obstacle or next(iter(reasons), "The first call")
        return _Vote(valid, reason, traces.is_worth_keeping(), _numbers[0])

    def _first(self, reasons: list[str]) -> str:
        """This rank's reason, or else the first that another rank has."""
        others = (
            f"On rank {member}: {reason}"
            for member, reason in zip(self.group.members, reasons)
            if reason
        )
        return reasons[self.group.rank] or next(others, "")

    def _replay(self, trace: Trace, survey: Survey, reason_to_run: str) -> Captured:
        self._replayed = trace
        self._reason_to_run = reason_to_run
        self._has_run = False
        # A path that depends on the data has to last a while before it is worth compiling as a
        # whole.
        is_fragile = trace.captured.guarded >= _MANY_GUARDED
        is_in_doubt = self.traces.has_strayed or is_fragile
        with self.group.together(), self.statistics.timing("recording"):
            trace.captured.program.is_on_trial = is_fragile and not trace.replays
            if trace.replays >= 2 * is_in_doubt:
                trace.improve(self.invocation.budget)

        def run(diary: Diary | None) -> Returned:
            self._has_run = True
            with self.statistics.timing("running"):
                return run_plainly(self.group, self.invocation, diary)

        return trace.replay(self.group, self.invocation, survey, run if reason_to_run else None)

    def _record(
        self, purpose: str, witness: Witness | None, lesson: Lesson | None = None
    ) -> Captured:
        traces, group, start = self.traces, self.group, time.perf_counter()
        with self.statistics.timing("recording"):
            captured = record(group, self.invocation, purpose, witness, traces.has_strayed, lesson)
        traces.recording_seconds = time.perf_counter() - start
        captured.muting = traces.muting
        return races.resolved(group, self.invocation, captured) if witness else captured

    def _can_be_kept(
        self, captured: Captured, testimony: outside.Testimony, has_variables: bool, seconds: float
    ) -> bool:
        """Whether no rank has an obstacle to replays. `seconds` are those that a survey takes."""
        traces, obstacle = self.traces, testimony.obstacle
        if captured.unguardable:
            obstacle = obstacle or Obstacle(_UNGUARDABLE, captured.unguardable)
        if seconds > max(_QUICK_SECONDS, traces.recording_seconds / 2) and not traces.is_jit:
            obstacle = obstacle or Obstacle(
                "The objects that the function can reach take too long to compare"
            )
        if captured.guarded >= _SURE_TO_CHANGE and _has_new_shapes(captured):
            obstacle = obstacle or Obstacle(_NEW_SHAPES, will_pass=True)
        reports = self.group.gather((obstacle, testimony.is_racy))
        testimony.is_racy = any(is_racy for _, is_racy in reports)
        obstacles = [(rank, found) for rank, (found, _) in enumerate(reports) if found]
        earlier, traces.obstacle = traces.obstacle, ""
        if obstacles:
            if has_variables and any(found.reason == _UNGUARDABLE for _, found in obstacles):
                traces.takes_variables = False
            first_rank, first = obstacles[0]
            self._note(obstacle or first, first_rank == self.group.rank and not has_variables)
            if traces.obstacle == earlier or any(x.reason == _NEW_SHAPES for _, x in obstacles):
                traces.misses = max(traces.misses, _PATIENCE)  # The next would fare no better.
        return not obstacles

    def _note(self, obstacle: Obstacle, is_first: bool) -> None:
        """Remember an obstacle. With `jit=True`, the first rank that has one says so once."""
        traces = self.traces
        traces.obstacle = (
            f"{obstacle.reason} ({obstacle.site})" if obstacle.site else obstacle.reason
        )
        if traces.is_jit and is_first and not traces.has_spoken and not obstacle.will_pass:
            traces.has_spoken = True
            text = located(
                f"{obstacle.reason},\nso despite jit=True the function is recorded on every call.",
                obstacle.site,
            )
            print("mpiad:", text, file=sys.stderr, flush=True)


def _has_new_shapes(captured: Captured) -> bool:
    """Whether lengths change from step to step, even in blocks that no template can serve."""
    shapes = {x.shape for x in captured.inputs[captured.given :]}
    program = captured.program
    return program.has_new_shapes or (program.is_varied and len(shapes) >= _MANY_SHAPES)


def _key(fn: UserFunction) -> object:
    entry = entry_of(fn)
    return getattr(entry, "__code__", type(fn))
