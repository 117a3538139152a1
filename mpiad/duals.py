"""What each MPI operation becomes in the adjoint, in words.

It is apart from `rules`, since diagrams need no JAX.
"""

from typing import NamedTuple


class Kind(NamedTuple):
    dual: str | None  # Its adjoint, where that is one collective.
    prose: str
    shares_result: bool = False


BY_GATHERING = "gathers all ranks' operands and cotangents, and reverses the reduction locally"

# In the order of `Collective::Kind` in native/binding.h.
KINDS = {
    "barrier": Kind(
        None, "nothing: adjoint messages name their source and tag, so they need no synchronisation"
    ),
    "bcast": Kind("reduce", "sums the cotangents on the root", shares_result=True),
    "reduce": Kind("bcast", "broadcasts the root's cotangent"),
    "allreduce": Kind("allreduce", "sums the cotangents over all ranks", shares_result=True),
    "gather": Kind("scatter", "scatters the root's cotangent"),
    "scatter": Kind("gather", "gathers the cotangents on the root"),
    "allgather": Kind(
        "reduce_scatter", "sums the cotangents and gives each rank its own part", shares_result=True
    ),
    "reduce_scatter": Kind("allgather", "gathers the cotangents on all ranks"),
    "alltoall": Kind(
        "alltoall", "the same, with the counts exchanged; neighbourhood collectives are sparse ones"
    ),
    "scan": Kind(None, BY_GATHERING),
    "exscan": Kind(None, BY_GATHERING),
}

# By the name of the rule.
PROSE = {
    "icollective": (
        "waits for the adjoint collective and adds its result to the cotangent of the data"
    ),
    "wait_collective": "posts the adjoint collective",
    "isend": "waits for the adjoint receive and adds what arrived to the cotangent of the data",
    "irecv": "waits for the adjoint send",
    "wait_send": "posts a receive from the destination, with the same tag",
    "wait_recv": (
        "posts a send of the cotangent to the source and with the tag that matched; "
        "what was not overwritten keeps its own"
    ),
    "ready": "nothing: it only says which wait comes next",
    "probe": "nothing: no data moves",
    "drop": "nothing; a send that has no wait posts its adjoint receive when that is needed",
}
