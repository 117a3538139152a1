"""The worked example of docs/architecture.md shows the forms that mpiad really makes.

With MPIAD_TEST_WRITE_DOCS=1, which `make docs` sets, the test writes them into the page.
"""

import ast
import inspect
import itertools
import os
import textwrap

import numpy as np
import pytest
from launching import ROOT
from mpi4py import MPI
from support import comm, left, rank, right

import mpiad
from mpiad import compat, mpi_table, transform
from mpiad.capture import recording
from mpiad.capture.instrument import rewriting
from mpiad.trace import tape_ops
from mpiad.trace.tape import Node

PAGE = ROOT / "docs/architecture.md"


def energy(u):
    halo = np.zeros(1)
    for _ in range(20):
        request = comm.Irecv(halo, left, MPI.ANY_TAG)
        comm.Send(u[-1:], right, tag=7)
        request.Wait()
        u = np.sin(u + halo)
    print(u.max())
    total = u.sum()
    return comm.allreduce(total)


def instrumented():
    tree = rewriting.instrument(ast.parse(inspect.getsource(energy)), lambda line, variable: line)
    return "\n".join(ast.unparse(tree).split("\n")[3:-3]).replace("__mpiad__", "hooks")


def name_of(op):
    """The function's name, or that of the NumPy function which it applies."""
    functions = [value for _, value in op.params if callable(value)] or [op.function]
    return getattr(functions[0], "__name__", op.function.__name__).lstrip("_")


def listing(entries):
    """A tape, without the iterations between its first and its last."""
    numbers = {}

    def name(value):
        if value.data is not None:
            return str(value.data.tolist())
        return f"v{numbers.setdefault(value, len(numbers))}"

    def line_for(node):
        inputs, outputs = (", ".join(map(name, each)) for each in (node.inputs, node.outputs))
        call = f"{outputs} = " * bool(outputs) + f"{name_of(node.op)}({inputs})"
        return f"{call:36}# line {node.site.line - energy.__code__.co_firstlineno + 1}"

    runs = [[]]
    for entry in entries:
        if not isinstance(entry, Node):
            runs.append([])
        elif entry.site.file == __file__ and entry.op.function is not tape_ops.dependence:
            runs[-1].append(line_for(entry))
    first, *others, last = filter(None, runs)
    return [*first, f"... {len(others)} more iterations ...", *last]


def links_of(chain):
    blocks = list(dict.fromkeys(link.block for link in chain._links))
    lines = [
        f"slots {list(link.results)} = block_{blocks.index(link.block)}(slots {list(link.inputs)})"
        for link in chain._links
    ]
    return [*lines[:2], f"... {len(lines) - 4} more ...", *lines[-2:]]


def steps_of(staging):
    """The MPI primitives of a sweep, with each run of other equations on floats as one step."""
    function, shapes = staging
    names = [
        equation.primitive.name.removeprefix("mpi_")
        for equation in compat.trace(function, *shapes)[0].eqns
        if equation.effects or any(x.aval.dtype.kind == "f" for x in equation.outvars)
    ]
    steps = [name if name in mpi_table.PRIMITIVES else "(local)" for name in names]
    return " ".join(step for step, _ in itertools.groupby(steps))


def sweeps_of(block):
    program = block._staged.program
    sides = program.in_avals, program.out_avals
    with tape_ops.numpy_semantics():
        inexact = [[aval.dtype.kind == "f" for aval in avals] for avals in sides]
        sweeps = transform.Adjoint(program, *inexact).split()
        return [f"forward:  {steps_of(sweeps.forward)}", f"backward: {steps_of(sweeps.backward)}"]


def stages(monkeypatch):
    """The lines of each form, from a real gradient."""
    seen = {}

    def prune(entries, *args, real=recording.prune):
        seen.setdefault("tape", listing(entries))
        pruned = real(entries, *args)
        seen.setdefault("pruned", listing(pruned[0])[-4:])
        return pruned

    def cut(*args, real=recording.cut):
        chain, constants = real(*args)
        seen.setdefault("chain", chain)
        return chain, constants

    monkeypatch.setattr(recording, "prune", prune)
    monkeypatch.setattr(recording, "cut", cut)
    value, gradient = mpiad.value_and_grad(energy)(np.array([1.0, 2.0]) + 2 * rank)
    source = inspect.getsource(energy).splitlines()
    return seen | {
        "program": [f"{number:2}  {line}" for number, line in enumerate(source, 1)],
        "instrumented": textwrap.dedent(instrumented()).splitlines(),
        "chain": links_of(seen["chain"]),
        "sweeps": sweeps_of(seen["chain"]._links[0].block),
        "result": [f"value {value:.4f}, gradient {gradient.round(4).tolist()}"],
    }


@pytest.mark.tiers
@pytest.mark.ranks(2)
def test_the_worked_example_is_current(monkeypatch):
    forms = stages(monkeypatch)
    if rank == 0:
        page = current = PAGE.read_text()
        for name, lines in forms.items():
            before, marker, rest = current.partition(f"<!-- {name} -->\n```text\n")
            assert marker, name
            current = before + marker + "\n".join(lines) + "\n" + rest[rest.index("```") :]
        if os.environ.get("MPIAD_TEST_WRITE_DOCS"):
            PAGE.write_text(page := current)
        assert page == current, "run `make docs`"
