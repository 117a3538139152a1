"""Finding the bodies that differ only in their lengths, so that they are translated only once.

A body's *pattern* has, in place of each long axis, the number of that length among the body's
different ones. Bodies with equal patterns can share an `execute.Template`.
"""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Any

from mpiad import execute
from mpiad.capture.lower.translation import Source, translated
from mpiad.execute.interpreter.lengths import Lengths
from mpiad.tables import Recent
from mpiad.trace.spans import Body, BodyStep
from mpiad.trace.tape import Op, Type
from mpiad.typing import Shape

_LONGEST_FIXED = 3  # Such an axis has components, and 0 and 1 follow rules of their own.
_PATTERNS_KEPT = 256
_PLAIN_USES = 2  # A pattern gets a template once so many bodies have had it.
_MOST_TEMPLATES = 4  # For one pattern, whose code may depend on which of two arrays is longer.
_SHAPED = frozenset({"shape", "type", "box"})  # The parameters of operations that hold shapes.


class _BodyPattern:
    def __init__(self) -> None:
        self.uses = 0
        self.templates: list[execute.Template | None] = []  # None where none could be made.


class Templates:
    """The templates of recent patterns."""

    def __init__(self) -> None:
        self._patterns = Recent[Hashable, _BodyPattern](_PATTERNS_KEPT)

    def block(
        self,
        body: Body,
        sources: tuple[Source, ...],
        exported: tuple[int, ...],
        types: tuple[Type, ...],
        make_own: Callable[[], execute.Block],
    ) -> execute.Block | None:
        """A block that shares its code, if one can. `make_own` makes one that does not."""
        numbers: dict[int, tuple[int]] = {}
        numbering = _Substitution(lambda length: numbers.setdefault(length, (len(numbers),)))
        key = Body(numbering.steps(body), ()), sources, exported, numbering.types(types)
        pattern, given = self._patterns.get_or_make(key, _BodyPattern), list(numbers)
        for template in filter(None, pattern.templates):
            if block := template.resized(given, make_own):
                return block
        pattern.uses += 1
        if pattern.uses <= _PLAIN_USES or len(pattern.templates) >= _MOST_TEMPLATES:
            return None
        lengths, made = Lengths(given), None
        symbols = _Substitution(dict(zip(given, lengths.given)).__getitem__)
        with suppress(TypeError):  # A rule needs a true integer.
            code, lacking = translated(symbols.steps(body), sources, exported, symbols.types(types))
            made = None if lacking else execute.Template(code, lengths)
        pattern.templates.append(made)
        return made.resized(given, make_own) if made else None


class _Substitution(dict[Type, Type]):
    """Puts what a function gives in the place of each long axis. It remembers the types."""

    def __init__(self, function: Callable[[int], Any]) -> None:
        self._function = function

    def __missing__(self, type: Type) -> Type:
        self[type] = new = self._shape(type[0]), type[1]
        return new

    def _shape(self, shape: Shape) -> Shape:
        return tuple([n if n <= _LONGEST_FIXED else self._function(n) for n in shape])

    def types(self, types: Sequence[Type]) -> tuple[Type, ...]:
        return tuple(map(self.__getitem__, types))

    def steps(self, body: Body) -> tuple[BodyStep, ...]:
        steps = []
        for op, site, sources, types in body.steps:
            for name, _ in op.params:
                if name in _SHAPED:
                    op = Op(op.function, tuple(map(self._parameter, op.params)))
                    break
            steps.append(
                tuple.__new__(BodyStep, (op, site, sources, tuple(map(self.__getitem__, types))))
            )
        return tuple(steps)

    def _parameter(self, parameter: tuple[str, Any]) -> tuple[str, Any]:
        name, x = parameter
        if name == "shape":
            return name, self._shape(x)
        if name == "type":
            return name, self[x]
        if name == "box":
            shapes = {part: self._shape(getattr(x, part)) for part in ("frame", "sizes", "shape")}
            return name, x._replace(**shapes)
        return parameter
