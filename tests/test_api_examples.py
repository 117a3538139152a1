"""Every public function lists its arguments and its result, and has an example that runs."""

import doctest
import inspect
import re
import runpy

import pytest

import mpiad

FUNCTIONS = {name: f for name in mpiad.__all__ if inspect.isfunction(f := getattr(mpiad, name))}


def examples(thing):
    found = doctest.DocTestParser().get_examples(thing.__doc__)
    return "".join(example.source for example in found)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_docstring_lists_the_arguments_and_shows_a_call(name):
    function = FUNCTIONS[name]
    arguments, returns, _ = inspect.getdoc(function).partition("Args:")[2].partition("Returns:")
    assert re.findall(r"(?m)^    (\w+): ", arguments) == list(
        inspect.signature(function).parameters
    )
    assert returns
    assert f"mpiad.{name}(" in examples(function)


@pytest.mark.ranks(3)
def test_the_examples_run(tmp_path):
    for name, function in FUNCTIONS.items():
        path = tmp_path / f"example_of_{name}.py"  # The recorder reads a function's source.
        path.write_text(examples(mpiad) + examples(function))
        runpy.run_path(str(path))
