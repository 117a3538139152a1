"""Which messages carry inexact numbers, and so could have an adjoint."""

import pickletools
import re

from mpiad.mpi_model import PICKLED, Operation, Payload


def is_inexact(operation: Operation) -> bool:
    """Whether an operation sends inexact numbers. That is known only while it is being posted."""
    if not operation.share:
        return operation.kind == "send" and _is_inexact(Payload(operation.amount, operation.data))
    gives = operation.share.gives or {}
    return any(map(_is_inexact, [gives] if isinstance(gives, Payload) else gives.values()))


def _is_inexact(payload: Payload) -> bool:
    if payload.amount.types != PICKLED:
        return any("float" in name or "complex" in name for name in payload.amount.types)
    has_dtype = False
    try:  # Reading the opcodes runs none of the program's code, as loading would.
        for opcode, argument, _ in pickletools.genops(payload.data):
            word = argument if isinstance(argument, str) else ""
            has_dtype |= word == "dtype"
            is_inexact_dtype = has_dtype and re.fullmatch(r"[fc]\d+", word)
            if opcode.name.endswith("FLOAT") or word == "complex" or is_inexact_dtype:
                return True
    except ValueError:  # The program has given mpi4py another serialiser, so there is no telling.
        return True
    return False
