"""From a call of a kernel to its form: what each callee stands for."""

import inspect
from enum import Enum
from types import FunctionType
from typing import Any

import numba
import numpy as np
from numba.stencils.stencil import StencilFunc

from mpiad.kernels.form import Unknown, Var
from mpiad.kernels.read import (
    arrays,
    completions,
    definitions,
    draws,
    fields,
    functions,
    library,
    linear,
    numbers,
    signatures,
    stencils,
)
from mpiad.kernels.read.arrays import stored
from mpiad.kernels.read.building import FormBuilder, Names, constant, like
from mpiad.kernels.read.expressions import Inner
from mpiad.kernels.read.frozen import FrozenGlobals
from mpiad.kernels.read.statements import Frame
from mpiad.runtime.mpi import MPI

_WRITTEN_OUT = library.FUNCTIONS | linear.FUNCTIONS
_LIBRARIES = library.__name__, linear.__name__, completions.__name__
_DEEPEST = 40  # Calls that nest more deeply are taken for recursion.
# The functions of numba-mpi that communicate.
MESSAGES = {
    *("send", "recv", "sendrecv", "isend", "irecv", *completions.NAMES),
    *("barrier", "bcast", "allreduce", "reduce", "scatter", "gather", "allgather"),
}
_Number = bool | int | float | complex | np.number | np.bool_


class KernelReader:
    """Reads one call of a kernel, and inlines all that it calls."""

    def __init__(self) -> None:
        self.builder = FormBuilder()
        # The global arrays, which become parameters.
        self.outside: dict[int, tuple[Var, np.ndarray]] = {}
        self.frozen = FrozenGlobals()
        self.frame: Frame | None = None  # Of the innermost call.
        self._depth = 0

    def value(self, thing: object) -> object:
        """The value for an object from outside the function."""
        if isinstance(thing, _Number) and not isinstance(thing, Enum):
            return constant(thing)
        if isinstance(thing, tuple):
            return like(thing, map(self.value, thing))
        if not isinstance(thing, np.ndarray):
            return thing
        if thing.dtype.kind not in "biufc":
            raise Unknown(f"an array of {thing.dtype}")
        if id(thing) not in self.outside:
            copy = np.array(thing, order="C")
            array = self.builder.variable(numba.typeof(copy), "table")
            self.outside[id(thing)] = array, copy
            self.frozen.note_copy(thing, copy)
            self.builder.owners[array] = array
        return self.outside[id(thing)][0]

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Add the statements of a call, and return its value."""
        builder = self.builder
        if isinstance(function, Inner):
            return function.call(*args, **kwargs)
        if isinstance(function, np.ufunc) and len(args) + ("out" in kwargs) > function.nin:
            out = kwargs.pop("out", args[-1])
            arrays.assign(builder, out, ..., self.call(function, *args[: function.nin], **kwargs))
            return out
        if str(getattr(function, "__module__", "")).startswith("numba_mpi."):
            return self._message(getattr(function, "py_func", function), *args, **kwargs)
        if isinstance(function, StencilFunc):
            return stencils.call(builder, self._inlined, function, *args, **kwargs)
        if signatures.is_compiled(function):
            with self.frozen.inside(function):
                return signatures.call(builder, self._inlined, function, args, kwargs)
        if draws.is_a_draw(function):
            return draws.call(builder, function, args, kwargs)
        if function in _WRITTEN_OUT:
            return self._inlined(_WRITTEN_OUT[function], None, {}, *args, **kwargs)
        if handler := functions.FUNCTIONS.get(function):
            return handler(builder, *args, **kwargs)
        if isinstance(function, FunctionType) and function.__module__ in _LIBRARIES:
            return self._inlined(function, None, {}, *args, **kwargs)
        if (dtype := numbers.dtype_of(function)) is not None and len(args) == 1:
            return numbers.cast(builder, args[0], dtype)
        if numbers.is_elementwise(function) and not kwargs:
            return arrays.elementwise(builder, function, *args)
        if (
            isinstance(function, type)
            and issubclass(function, tuple)
            and hasattr(function, "_make")
        ):
            return function(
                *(stored(builder, x) for x in args),
                **{k: stored(builder, x) for k, x in kwargs.items()},
            )
        return self._overloaded(function, [stored(builder, x) for x in args], kwargs)

    def _overloaded(
        self, function: object, args: list[object], kwargs: dict[str, object]
    ) -> object:
        """Inline the Python that numba compiles in place of a function."""
        unknown = Unknown(getattr(function, "__name__", f"a call of a {type(function).__name__}"))
        if (implementation := signatures.implementation(function, args, kwargs)) is None:
            raise unknown
        try:
            return self._inlined(implementation, None, {}, *args, **kwargs)
        except Unknown as error:
            # The parts of numba's own implementation would mean nothing to the user.
            is_numbas = str(implementation.__module__).startswith("numba.")
            raise unknown if is_numbas else error from None

    def _message(self, function: FunctionType, /, *args: object, **kwargs: object) -> object:
        if (name := function.__name__) in ("rank", "size"):
            return constant(np.intc(getattr(MPI.COMM_WORLD, name)))
        if name not in MESSAGES:
            raise Unknown(f"numba_mpi.{name}")
        bound = inspect.signature(function).bind(*args, **kwargs)
        bound.apply_defaults()
        given = tuple(self.value(stored(self.builder, x)) for x in bound.arguments.values())
        if results_of := completions.RESULTS.get(name):
            return self._inlined(results_of, None, {}, self.builder.send(name, given, posts=True))
        request = self.builder.send(name, given, posts=name in ("isend", "irecv"))
        status = constant(np.intc(0))
        return (status, request) if request else status

    def _inlined(
        self, function: Any, compiled: object, casts: Names, /, *args: object, **kwargs: object
    ) -> object:
        """Inline a Python function, as `signatures.Inline` describes."""
        if self._depth > _DEEPEST:
            raise Unknown("recursion")
        bound = inspect.signature(function).bind(*(stored(self.builder, x) for x in args), **kwargs)
        given = dict(bound.arguments)
        bound.apply_defaults()
        names = {
            name: given[name] if name in given else self.value(x)
            for name, x in bound.arguments.items()
        }
        module = str(function.__module__)
        is_a_librarys = module in _LIBRARIES or module.startswith("numba.")
        file = "" if is_a_librarys else function.__code__.co_filename
        if not self.frame:
            names |= fields.entered(args)
        self._depth += 1
        outside = definitions.outside_of(function, compiled)
        if not is_a_librarys:
            self.frozen.note(function, outside)
        frame = Frame(self, file, outside, names, casts)
        result = frame.result_of(definitions.tree_of(function))
        self._depth -= 1
        return result if self.frame else fields.left(result, args, frame.changed)
