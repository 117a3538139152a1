"""How the primitives run: as custom calls under `jax.jit`, and one at a time outside it."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

from mpiad import abi, compat
from mpiad.mpi_table import FUSABLE, KINDS
from mpiad.rules import FUSED, RULES, FusedStep, Rule
from mpiad.rules.agreement import checksums
from mpiad.runtime import failure, native
from mpiad.transform import FENCE

_PLATFORMS = {"cpu": "cpu", "cuda": "CUDA"}


def install() -> None:
    """Register the native handlers with XLA, and give each primitive its lowering."""
    for primitive in (*RULES, FUSED):
        lower: Callable[..., Any] = (
            _lower_fused if primitive is FUSED else functools.partial(_lower, primitive)
        )
        for platform, name_in_xla in _PLATFORMS.items():
            handler = getattr(native.library(), f"{primitive.name}_{platform}")
            jax.ffi.register_ffi_target(
                _target(primitive), jax.ffi.pycapsule(handler), platform=name_in_xla
            )
            # A cached lowering would not see which operands are constants.
            mlir.register_lowering(primitive, lower, platform=platform, cacheable=False)
        primitive.def_impl(functools.partial(_run_eagerly, primitive))
    fence = jax.ffi.pycapsule(native.library().mpiad_fence)
    jax.ffi.register_ffi_target(FENCE.name, fence, platform="cpu")
    in_place = jax.ffi.ffi_lowering(FENCE.name, operand_output_aliases={0: 0})
    mlir.register_lowering(FENCE, in_place, platform="cpu")


def _target(primitive: Primitive) -> str:
    return f"mpiad_{primitive.name}"


class _Operands:
    """The operands of one custom call, and a table with an entry for each operand of its steps.

    An entry is either a known integer, or `abi.PASSED` plus the position of a buffer. Each buffer
    costs time, and on a GPU a synchronise, so constants get none and equal integers share one.
    """

    def __init__(self, values: Sequence[object]) -> None:
        self._values = values
        self._entries: list[int] = []
        self._integers: dict[object, int] = {}  # The entries of those that are passed.
        self.passed: list[int] = []  # The positions of the values that become buffers.

    def add(self, rule: Rule, first: int, avals: Sequence[Any]) -> int:
        """Take the operands of one primitive, and return where their entries begin."""
        start = len(self._entries)
        for number, aval in enumerate(avals):
            value, is_data = self._values[first + number], number - 1 == rule.data
            if is_data and not rule.reads_data:
                continue
            if is_data or aval.shape or (number > 0 and rule.name == "store"):
                self._entries.append(self._pass(first + number))
            elif (known := compat.lowered_integer(value)) is not None:
                self._entries.append(known)
            else:
                self._integers[value] = self._integers.get(value) or self._pass(first + number)
                self._entries.append(self._integers[value])
        return start

    def _pass(self, index: int) -> int:
        self.passed.append(index)
        return abi.PASSED + len(self.passed) - 1

    def attributes(self) -> dict[str, object]:
        return {"operands": np.array(self._entries, np.int64)}


def _lower(primitive: Primitive, ctx: Any, *values: object, **params: Any) -> Sequence[Any]:
    rule, operands = RULES[primitive], _Operands(values)
    attributes: dict[str, object] = {}
    fields = _fields(rule, ctx.avals_in, params) | {"operand": operands.add(rule, 0, ctx.avals_in)}
    if "text" in params:
        attributes["text"] = params["text"]
    if (collective := params.get("collective")) and rule.data is not None:
        fields |= {"kind": list(KINDS).index(collective.kind), "root": collective.root}
        fields |= {"op": native.operator_number(collective.op), "in_turns": collective.in_turns}
        dtype, data = params["dtype"], ctx.avals_in[1 + rule.data]
        fields["terms"], fields["balance"] = checksums(
            collective, params["comm"].rank, (dtype.name, data.shape[1:])
        )
        row = math.prod(data.shape[1:]) * dtype.itemsize // native.mpi_datatype(dtype).size
        attributes |= {
            name: np.array(getattr(collective, name), np.int64) * row
            for name in ("send", "receive")
        }
    attributes |= _table([fields]) | operands.attributes()
    return compat.lower_ordered_call(ctx, _target(primitive), values, operands.passed, attributes)


def _lower_fused(ctx: Any, *values: object, steps: Sequence[FusedStep]) -> Sequence[Any]:
    """Lower adjacent posts and waits to one call, in which each step has its own row of fields.

    A receive's result takes the memory of its old buffer.
    """
    operands = _Operands(values)
    rows: list[dict[str, Any]] = []
    aliases: dict[int, int] = {}
    first_operand = first_result = 0
    for number, step in enumerate(steps):
        rule = RULES[step.primitive]
        avals = ctx.avals_in[first_operand : first_operand + step.operands]
        places = {"kind": FUSABLE.index(rule.name), "post": step.post, "result": first_result}
        places["operand"] = operands.add(rule, first_operand, avals)
        places["wait"] = next((n for n, other in enumerate(steps) if other.post == number), -1)
        rows.append(_fields(rule, avals, dict(step.params)) | places)
        if rule.returns_data:
            aliases[len(operands.passed) - 1] = first_result
        first_operand += step.operands
        first_result += len(step.results)
    attributes = _table(rows) | operands.attributes()
    return compat.lower_ordered_call(
        ctx, _target(FUSED), values, operands.passed, attributes, aliases
    )


def _fields(rule: Rule, avals: Sequence[Any], params: dict[str, Any]) -> dict[str, Any]:
    dtype = params["dtype"]
    fields = {
        "comm": params["comm"].number,
        "datatype": native.datatype_number(dtype),
        "itemsize": dtype.itemsize,
        "site": str(params["site"]),
    }
    fields |= {name: params[name] for name in ("adjoint", "mode", "blocks") if name in params}
    if rule.data is not None:
        fields["bytes"] = avals[1 + rule.data].size * dtype.itemsize
    return fields


def _table(rows: Sequence[dict[str, Any]]) -> dict[str, object]:
    """The attributes that every custom call has."""
    sites, numbers = b"", list[int]()
    for row in rows:
        site = row["site"].encode(errors="replace")
        placed = row | {"site_start": len(sites), "site_length": len(site)}
        numbers += [placed.get(name, 0) for name in abi.CALL_FIELDS]
        sites += site
    return {"steps": np.array(numbers, np.int64), "sites": sites.decode()}


def _run_eagerly(primitive: Primitive, *operands: object, **params: object) -> list[jax.Array]:
    with failure.native_errors(), jax.disable_jit(False):
        results = _compiled(primitive, **params)(*operands)
        jax.effects_barrier()
    return results


@functools.lru_cache(maxsize=1024)
def _compiled(primitive: Primitive, **params: object) -> Callable[..., list[jax.Array]]:
    return jax.jit(lambda *operands: primitive.bind(*operands, **params))
