"""The collective steps from an evaluated gradient to its printed module."""

import contextlib
import functools
import runpy
import tempfile
from collections.abc import Container, Mapping, Sequence
from pathlib import Path

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from mpiad import capture, compat, transform
from mpiad.errors import Error, Site, located
from mpiad.gradient.arguments import Invocation, Objective
from mpiad.gradient.evaluation import Evaluation
from mpiad.gradient.front_ends import Captured, private_twins
from mpiad.printer import graph, messages, parameters
from mpiad.printer.doubts import NearbyChecks, doubts_of
from mpiad.printer.first_iterations import as_printable, with_even_loops
from mpiad.printer.function import Function
from mpiad.printer.kernel_functions import Kernels
from mpiad.printer.lower.lowering import FAILING_GUARD, GUARD, UNREPEATABLE
from mpiad.printer.marks import Marked
from mpiad.printer.parameters import Parameter
from mpiad.printer.passive import PassiveNames
from mpiad.printer.source import AdjointSource
from mpiad.printer.traced_calls import traced_sites
from mpiad.printer.write.assembling import RankText, assembled
from mpiad.printer.write.variables import identifier
from mpiad.printer.write.writing import write
from mpiad.rules import RULES, Communicator
from mpiad.runtime.group import Group, Label
from mpiad.trace.call_stacks import Calls
from mpiad.transform.analysis.dataflow import equations
from mpiad.typing import Array

_SENSITIVE = (
    "NumPy rounds otherwise than XLA, and messages may arrive in another order. "
    "If the program is sensitive to that\n"
    "here, print it for other arguments."
)


def printed(
    evaluation: Evaluation,
    objective: Objective,
    title: str,
    given: Sequence[Parameter],
    returned: int | Sequence[int],
    again: Invocation | None,
) -> AdjointSource:
    """Print the adjoint of an evaluation, together with the other ranks of its group.

    The gradient is computed first, with all its checks, and the module has to reproduce it.
    `returned` has the parameters whose gradients the module returns, like `argnums`. `again` is the
    same call, if it may run a second time.
    """
    group = evaluation.group
    value, _, gradients = evaluation.value_and_grad(objective)
    leaves = evaluation.invocation.structure.flatten_up_to(gradients)
    care, gradients = evaluation.by_convention(leaves)
    expected = [value]
    for parameter in (given[position] for position in np.atleast_1d(returned)):
        bars = [np.asarray(gradients[number]) for number in parameter.leaves]
        expected += [sum(group.gather(sum(bars)))] if parameter.is_summed else bars

    def verified(captured: Captured) -> AdjointSource:
        source = _module(evaluation, captured, care, title, given, returned)
        _verify(group, source, given, expected, evaluation.epsilon)
        return source

    with group.together():
        _refuse_unrepeatable(evaluation.captured)
        first = as_printable(evaluation.captured)
    if again and (second := with_even_loops(group, first, again)):
        with contextlib.suppress(Error):
            with group.together():
                _refuse_unrepeatable(second)
            return verified(second)
    return verified(first)


def _refuse_unrepeatable(captured: Captured) -> None:
    for loss in filter(None, captured.losses):
        raise Error(located(UNREPEATABLE, loss.site))
    if captured.unguardable:
        raise Error(located(UNREPEATABLE, captured.unguardable))


def _module(
    evaluation: Evaluation,
    captured: Captured,
    care: transform.Care,
    title: str,
    given: Sequence[Parameter],
    returned: int | Sequence[int],
) -> AdjointSource:
    """Print one form of the evaluation's program. Collective."""
    group = evaluation.group
    with group.together(), captured.semantics():
        program = transform.with_sliced_reductions(captured.program.staged.program)
        is_recorded = captured.real is not None
        constants = captured.inputs[len(evaluation.invocation.leaves) :]
        sites_of = _recorded_sites if is_recorded else traced_sites
        kept = (GUARD, FAILING_GUARD) if is_recorded else ()
        mark = functools.partial(Marked, program, _leaf_names(given), sites_of, kept)
        marked = mark()
    kernels = Kernels(group, program, [parameter.name for parameter in given], evaluation.has_moved)
    labels = _labels(group, program, is_recorded)
    with captured.semantics():
        survey = messages.survey(group, marked, constants, labels, is_recorded)
    names, rank_sets = _communicators(group, labels, has_twins=survey is None)
    is_guarded = is_recorded and any(eqn.params.get("name") == GUARD for eqn in equations(program))
    has_guards = any(group.gather(is_guarded))
    keys = zip(*group.gather([parameters.flat_keys(p, program.in_avals) for p in given]))
    are_flat = [bool(mine) and all(mine == theirs for theirs in others) for mine, *others in keys]
    reserved = ["comm", *rank_sets, *kernels.reserved]
    passive = PassiveNames(group.rank, group.size, [*reserved, *(p.name for p in given)])
    with group.together(), captured.semantics():
        if survey and survey.only_tested:
            marked = mark(survey.only_tested)
        block = Function(
            marked=marked,
            parameters=given,
            are_flat=are_flat,
            constants=constants,
            replicated=evaluation.invocation.is_replicated,
            returned=returned,
            returns=bool(captured.outputs),
            weights=evaluation.weights,
            rank=group.rank,
            care=care,
            is_recorded=is_recorded,
            has_guards=has_guards,
            survey=survey,
            comms={comm: names[label] for comm, label in labels.items()},
            kernels=kernels,
            passive=passive,
        ).graph()
    # No rank's variable may hide a constant or a function of the module.
    callees = [op.detail.name for op, _ in graph.walk(block) if op.kind == "function"]
    functions = [*callees, *(f"{name}_adjoint" for name in callees)]
    mine = list(passive.definitions), functions
    numbers, called = (set().union(*names) for names in zip(*group.gather(mine)))
    with group.together():
        lines, named = write(block, [*reserved, *numbers, *called])
    arrays = {name: constant.data for name, constant in named.items()}
    shares = group.gather(RankText(lines, arrays, passive.definitions))
    doubts = kernels.with_theirs(doubts_of(evaluation, program, given))
    lacking = set().union(*group.gather({p.name for p in given if not p.leaves}))
    result = _result(doubts, given, returned, ["comm", *rank_sets], lacking)
    on_root = None
    with group.together():
        if group.rank == 0:
            taken = [*reserved, *numbers]
            on_root = assembled(title, given, rank_sets, shares, result, kernels.functions, taken)
    source: AdjointSource = group.comm.bcast(on_root)
    return source


def _recorded_sites(eqns: Sequence[JaxprEqn], base: Calls) -> list[Site | None]:
    return list(map(capture.site_of, eqns))


def _result(
    doubts: NearbyChecks,
    given: Sequence[Parameter],
    returned: int | Sequence[int],
    comms: Sequence[str],
    lacking: Container[str],
) -> list[str]:
    """The last statements of `value_and_grad`. The sweeps know only dicts, lists and tuples.

    Some rank does not have the parameters that are `lacking`, and gets None for their gradients.
    """
    passed = [f"as_dicts({p.name})" if p.has_classes else p.name for p in given]
    call = doubts.call(passed, returned, comms)
    if any(parameter.is_summed for parameter in given):
        bars = parameters.usable([f"{parameter.name}_bar" for parameter in given])
        shares = [f"{bar} or 0.0" if p.name in lacking else bar for p, bar in zip(given, bars)]
        sums = [
            f"comm.allreduce({share})" if p.is_summed else bar
            for p, bar, share in zip(given, bars, shares)
        ]
        return [f"value, ({', '.join(bars)}) = {call}", f"return value, ({', '.join(sums)})"]
    if not any(parameter.has_classes for parameter in given):
        return [f"return {call}"]
    if isinstance(returned, int):
        return [f"return shaped_like((None, {given[returned].name}), {call})"]
    return [f"return shaped_like((None, [{', '.join(given[n].name for n in returned)}]), {call})"]


def _leaf_names(given: Sequence[Parameter]) -> list[str]:
    names = {
        number: identifier(parameter.name + path)
        for parameter in given
        for number, path in zip(parameter.leaves, parameters.leaf_paths(parameter.example))
    }
    return [names[number] for number in sorted(names)]


def _labels(group: Group, program: compat.Program, is_recorded: bool) -> dict[Communicator, Label]:
    """Names for the communicators that are the same on all their ranks.

    A recording's are private already.
    """
    calls = [eqn for eqn in equations(program) if eqn.primitive in RULES]
    used = list(dict.fromkeys(eqn.params["comm"] for eqn in calls))
    private = dict(zip(used, used)) if is_recorded else private_twins(group, used)
    return {comm: label for comm in used if (label := group.label(private[comm]))}


def _communicators(
    group: Group, labels: Mapping[Communicator, Label], has_twins: bool
) -> tuple[dict[Label, str], dict[str, list[tuple[int, ...]]]]:
    """Give each communicator a variable, which disjoint ones share.

    Returns the variables by label, and the sets of ranks that each but `comm` stands for. With
    `has_twins`, the adjoints travel on communicators of their own.
    """
    everyone = tuple(range(group.size))
    names: dict[Label, str] = {}
    rank_sets = {"comm": [everyone]}
    of_all_ranks = {label for theirs in group.gather(list(labels.values())) for label in theirs}
    for label in sorted(of_all_ranks):
        rank_set = tuple(map(group.members.index, label[0]))
        if rank_set == everyone and "comm" not in names.values():
            names[label] = "comm"
            continue
        fitting = (
            name
            for name, among in rank_sets.items()
            if all(set(rank_set).isdisjoint(other) for other in among)
        )
        names[label] = next(fitting, f"comm_{len(rank_sets)}")
        rank_sets.setdefault(names[label], []).append(rank_set)
    if has_twins:
        rank_sets |= {f"{name}_bar": among for name, among in rank_sets.items()}
    del rank_sets["comm"]
    return names, rank_sets


def _verify(
    group: Group,
    source: AdjointSource,
    given: Sequence[Parameter],
    expected: Sequence[Array],
    epsilon: float,
) -> None:
    """Run the module, and raise an error unless it gives the expected value and gradients.

    At a true kink beside a tied branch, the module may take another side than mpiad. Its sweeps
    must agree then.
    """
    examples = [parameter.example for parameter in given]
    with group.together(), tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "adjoint.py")
        source.save(path)
        module = runpy.run_path(str(path))

        def difference() -> float:
            with group.together(communicates=True):
                try:
                    got = module["value_and_grad"](*examples, comm=group.comm)
                except ValueError as error:
                    problem = f"The printed adjoint fails for these very arguments: {error}"
                    raise Error(located(f"{problem}\n{_SENSITIVE}")) from None
            return _difference(group, jax.tree.leaves(got), expected, epsilon)

        found = difference()
        if found and "Nearby" in module:
            module["Nearby"].settled = lambda nearby, **options: nearby
            found = difference()
        if found:
            problem = f"The printed adjoint differs from mpiad.grad by {found:.3g}."
            raise Error(located(f"{problem}\n{_SENSITIVE}"))


def _difference(
    group: Group, got: Sequence[Array], expected: Sequence[Array], epsilon: float
) -> float:
    """The largest difference of any entry on any rank, or zero if rounding explains it."""
    sizes = []
    for ours, theirs in zip(map(np.asarray, got), map(np.asarray, expected), strict=True):
        with np.errstate(all="ignore"):
            error = np.where(np.isnan(ours) & np.isfinite(theirs), np.inf, ours - theirs)
            sizes.append([np.nanmax(np.abs(x), initial=0) for x in (error, theirs)])
    difference, scale, epsilon = np.max(group.gather([*np.max(sizes, axis=0), epsilon]), axis=0)
    return float(difference) if difference > epsilon ** (1 / 3) * scale + epsilon**0.5 else 0
