"""What runs as Python in place of a kernel, a ufunc or a jitclass, so that it can be recorded."""

import sys
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy import ndarray

from mpiad.capture.dispatch import indexing
from mpiad.capture.memory import lineage
from mpiad.capture.numba.numba_kinds import source_of, with_source
from mpiad.capture.numba.state import Watch
from mpiad.capture.numpy import callbacks
from mpiad.capture.session import Call, Session
from mpiad.compat import numba as compat_numba
from mpiad.errors import Site
from mpiad.typing import UserFunction


class PythonVersion:
    """A kernel's Python function, with what numba does around it. `watch` has it recorded."""

    def __init__(self, session: Session, kernel: object, watch: Watch, site: Site) -> None:
        self._session, self._watch, self._site = session, watch, site
        self._kernel = with_source(kernel)

    def __call__(self, *args: object, **kwargs: object) -> object:
        function = self._watch(source_of(self._kernel) or self._kernel)
        if type(self._kernel).__name__ == "GUFunc":
            return self._generalized(function, *args, **kwargs)
        if hasattr(self._kernel, "py_func"):
            return self._typed(function, *args, **kwargs)
        return self._elementwise(function, *args, **kwargs)

    def _typed(self, function: UserFunction, /, *args: object, **kwargs: object) -> object:
        """A declared signature narrows single numbers."""
        if self._kernel._can_compile or len(self._kernel.signatures) != 1:
            return function(*args, **kwargs)
        (signature,) = self._kernel.nopython_signatures
        result = function(*map(self._narrowed, args, signature.args), **kwargs)
        return self._narrowed(result, signature.return_type)

    def _narrowed(self, thing: object, declared: object) -> object:
        is_single = str(declared) == "float32" and lineage.is_inexact(thing)
        return self._watch(np.float32)(thing) if is_single else thing

    def _elementwise(self, function: UserFunction, /, *args: object, out: object = None) -> object:
        inputs = args[: self._kernel.nin]
        (out,) = args[self._kernel.nin :] or (out,)
        dtypes = self._loop_for(inputs)[-1:] or None
        result = callbacks.elementwise(self._session, self._call(function, *inputs), dtypes=dtypes)
        if out is None:
            return self._item(result, ())
        indexing.set_item(self._session, self._call(ndarray.__setitem__, out, ..., result))
        return out

    def _generalized(self, function: UserFunction, /, *args: object, out: Any = None) -> object:
        """Call the function for each index of the axes that a gufunc's layout leaves."""
        parse = sys.modules["numba.np.ufunc.sigparse"].parse_signature
        taken, made = parse(self._kernel.gufunc_builder.signature)
        given = [*args, *(() if out is None else out if isinstance(out, tuple) else [out])]
        dtypes = self._loop_for(given[: len(taken)])
        arrays = [
            self._watch(np.asarray)(x, dtype) for x, dtype in zip(given, dtypes[: len(taken)])
        ]
        arrays += given[len(taken) :]
        lengths: dict[str, int] = {}
        outer = []
        for array, names in zip(arrays, [*taken, *made]):
            outer.append(array.shape[: array.ndim - len(names)])
            lengths |= dict(zip(names, array.shape[len(outer[-1]) :]))
        shape = np.broadcast_shapes(*outer)
        for names, dtype in list(zip([*taken, *made], dtypes))[len(given) :]:
            arrays.append(np.zeros((*shape, *(lengths[name] for name in names)), dtype))
            outer.append(shape)
        declared = next(
            iter(compat_numba.dispatcher_of(self._kernel).overloads.values())
        ).signature.args
        for index in np.ndindex(shape):
            parts = []
            for array, own, type in zip(arrays, outer, declared):
                key = tuple(i % length for i, length in zip(index[len(shape) - len(own) :], own))
                is_in_a_vector = len(own) == array.ndim and hasattr(type, "ndim")
                parts.append(self._item(array, (*key, None) if is_in_a_vector else key))
            function(*parts)
        outputs = arrays[len(taken) :]
        if len(given) == len(taken):
            outputs = [self._item(array, ()) if not array.ndim else array for array in outputs]
        return tuple(outputs) if len(outputs) > 1 else next(iter(outputs), None)

    def _loop_for(self, inputs: Sequence[object]) -> list[np.dtype]:
        """The dtypes of the inputs and outputs of the first signature that takes these inputs."""
        given = [np.asarray(thing).dtype for thing in inputs]
        for signature in self._kernel.types:
            dtypes = [np.dtype(code) for code in signature.replace("->", "")]
            if all(map(np.can_cast, given, dtypes)):
                return dtypes
        return []

    def _item(self, array: object, key: tuple[int | None, ...]) -> object:
        return indexing.get_item(self._session, self._call(ndarray.__getitem__, array, key))

    def _call(self, function: UserFunction, *args: object) -> Call:
        return Call(function, args, {}, self._site)


def stand_in(kind: Any, /, **fields: object) -> object:
    """A plain object with the methods and properties of the jitclass of this numba type."""
    members = {name: method.py_func for name, method in kind.jit_methods.items()}
    del members["__init__"]
    for name, accessors in kind.jit_props.items():
        members[name] = property(*(accessor.py_func for accessor in accessors.values()))
    return type(kind.classname, (SimpleNamespace,), members)(**fields)
