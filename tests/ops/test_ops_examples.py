"""Every public function of mpiad.ops lists its arguments, and has an example that runs."""

import doctest
import inspect
import re

import pytest

from mpiad import ops

FUNCTIONS = {name: f for name in ops.__all__ if inspect.isfunction(f := getattr(ops, name))}


def examples(thing):
    return "".join(
        example.source for example in doctest.DocTestParser().get_examples(thing.__doc__)
    )


def test_each_lists_its_arguments_and_shows_a_call():
    for name, function in FUNCTIONS.items():
        section = inspect.getdoc(function).partition("Args:")[2].partition("Example:")[0]
        listed = re.findall(r"(?m)^    (\w+): ", section)
        assert listed == list(inspect.signature(function).parameters), name
        assert f"ops.{function.__name__}(" in examples(function), name


@pytest.mark.ranks(3)
def test_the_examples_run():
    names = {}
    exec(examples(ops), names)
    for function in dict.fromkeys(FUNCTIONS.values()):
        exec(compile(examples(function), f"<example of {function.__name__}>", "exec"), dict(names))
        ops.barrier()  # No wildcard may catch a message of the next example.
    names["ring"].Free()
