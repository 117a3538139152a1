"""The backward steps of the nodes that nearly every program has, for a tape that is unwound.

They go by the node's own types, so that no new shape has to be translated. Each takes the node,
the cotangents so far and the values that are known, as an `unwound.Step` does.
"""

from mpiad.execute.cotangents import plus
from mpiad.execute.interpreter import messages, parts, selections
from mpiad.execute.interpreter.code import TAPE
from mpiad.execute.unwound import Bars, Known
from mpiad.runtime.requests import Requests
from mpiad.trace.tape import Node


def gather(node: Node, bars: Bars, known: Known) -> None:
    if (bar := bars.pop(node.outputs[0], None)) is not None:
        x, positions = node.inputs
        bars[x] = parts.added_at(*x.type, bar, bars.get(x), known[positions])


def select(node: Node, bars: Bars, known: Known) -> None:
    if (bar := bars.pop(node.outputs[0], None)) is not None:
        x, key = node.inputs
        bars[x] = selections.added(*x.type, bar, bars.get(x), known[key])


def join(node: Node, bars: Bars, known: Known) -> None:
    """The step of a concatenation along the first axis."""
    if (bar := bars.pop(node.outputs[0], None)) is None:
        return
    stop = 0
    for x in node.inputs:
        start, stop = stop, stop + x.type[0][0]
        if x.is_active:  # The parts do not overlap, so each has a single holder.
            bars[x] = plus(bars.get(x), bar[start:stop])


def isend(requests: Requests, node: Node, bars: Bars, known: Known) -> None:
    x = node.inputs[0]
    share = messages.isend_adjoint(requests, *x.type, None, known[node.outputs[0]], known[TAPE])
    bars[x] = plus(bars.get(x), share)


def wait_send(requests: Requests, node: Node, bars: Bars, known: Known) -> None:
    messages.wait_send_adjoint(requests, None, known[node.inputs[0]], known[TAPE])


def irecv(requests: Requests, node: Node, bars: Bars, known: Known) -> None:
    messages.irecv_adjoint(requests, None, known[node.outputs[0]], known[TAPE])


def wait_recv(requests: Requests, node: Node, bars: Bars, known: Known) -> None:
    (request,), (result,) = node.inputs, node.outputs
    bar = bars.pop(result, None)
    messages.wait_recv_adjoint(requests, *result.type, bar, known[request], known[TAPE])
