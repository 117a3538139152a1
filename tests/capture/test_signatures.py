"""The signatures of the rule tables, against their grammar and the libraries' own parameters."""

import importlib
import inspect

import numpy as np
import pytest

from mpiad.capture.dispatch import signatures
from mpiad.capture.numpy import numpy_table
from mpiad.capture.scipy import scipy_table

ALIASES = {"a_min": "min", "a_max": "max", "output": "out"}


def test_marks_are_split_from_names():
    assert signatures.parse("$a $$rest / axis !overwrite_a out @shapes") == [
        ("$", "a"), ("$$", "rest"), ("", "/"), ("", "axis"), ("!", "overwrite_a"), ("", "out")
    ]  # fmt: skip


@pytest.mark.parametrize(
    "signature", ["%a", "$#a", "$ a", "$a,", "@shape", "$a #a", "$$a $$b", "$out", "$a output"]
)
def test_a_malformed_signature_is_refused_when_its_handler_is_made(signature):
    with pytest.raises(ValueError, match=" in '"):
        signatures.handler_of(signatures.Entry(signature, abs))


def tabled():
    for name, entry in numpy_table.ENTRIES.items():
        yield f"numpy.{name}", signatures.find(np, name), entry.signature
    for name, signature in numpy_table.MOVES.items():
        yield f"numpy.{name}", signatures.find(np, name), signature
    for part, entries in scipy_table.ENTRIES.items():
        module = importlib.import_module(f"scipy.{part}")
        for name, entry in entries.items():
            yield f"scipy.{part}.{name}", getattr(module, name, None), entry.signature


def test_no_positional_argument_is_bound_to_another_parameter():
    """A name in the wrong place would hand an argument to the JAX function as something else."""
    misplaced, count = [], 0
    for name, function, signature in tabled():
        try:
            real = inspect.signature(function).parameters.values()
        except (TypeError, ValueError):  # It is compiled, or this release lacks it.
            continue
        count += 1
        for ours, theirs in zip(signatures.parse(signature), real):
            if theirs.kind not in (theirs.POSITIONAL_ONLY, theirs.POSITIONAL_OR_KEYWORD):
                break
            is_named = theirs.kind is theirs.POSITIONAL_OR_KEYWORD
            if is_named and ours.name != ALIASES.get(theirs.name, theirs.name):
                misplaced.append((name, ours.name, theirs.name))
    assert count > 150
    assert misplaced == []
