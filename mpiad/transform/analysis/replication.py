"""Whether a result is one value that the ranks share by construction, or each rank's own."""

from collections.abc import Collection, Sequence

from jax.extend.core import JaxprEqn

from mpiad.compat import LinearSolve, Program
from mpiad.transform import solves
from mpiad.transform.analysis.dataflow import Flow, shares_result

# The groups of ranks over which every active path to a value has been shared. None stands for all
# ranks.
Replication = frozenset[frozenset[int]] | None


def shared_by_both(a: Replication, b: Replication) -> Replication:
    return b if a is None else a if b is None else a & b


class _Replication(Flow[Replication]):
    def solved(self, solve: LinearSolve, operands: list[Replication]) -> Replication:
        """Raise an error if a replicated system has data that is not replicated.

        Such a system has no solution once one rank changes its copy alone.
        """
        layout = solves.SolveLayout(solve)
        if layout.is_replicated:
            inputs = solve.operator_inputs(operands, [None] * len(solve.rhs))
            products = self.outputs(solve.system.operator, inputs)
            solvers = set(layout.context.comm.members)
            for groups in (*products, *(operands[position] for position in solve.rhs)):
                if groups is not None and not any(group >= solvers for group in groups):
                    raise layout.not_replicated()
        return super().solved(solve, operands)


def replication_of_inputs(is_local: Sequence[bool]) -> list[Replication]:
    """The replication of each input. One is local if it is active and not replicated."""
    return [frozenset() if local else None for local in is_local]


def replication(
    program: Program, inputs: Sequence[Replication], members: Collection[int]
) -> list[Replication]:
    """The replication of each output, given that of the leading inputs."""

    def communicated(eqn: JaxprEqn, operands: Replication) -> Replication:
        if not shares_result(eqn):
            return frozenset()
        group = frozenset(eqn.params["comm"].members)
        return None if group == frozenset(members) else (operands or frozenset()) | {group}

    flow = _Replication(passive=None, join=shared_by_both, communicated=communicated)
    return flow.outputs(program, inputs)


def connects(by_rank: Sequence[Replication], members: Sequence[int]) -> bool:
    """Whether the ranks' findings add up to one shared value.

    A sum over the rows of a grid of ranks, and then over its columns, is an example.
    """
    if all(groups is None for groups in by_rank):
        return True
    groups = {group for groups in by_rank for group in groups or ()}
    reached = {members[0]}
    while touching := {group for group in groups if group & reached}:
        reached.update(*touching)
        groups -= touching
    return reached == set(members) and (len(members) == 1 or frozenset() not in by_rank)
