"""A digest of LLVM code that ignores its names and the order of its lines.

Those differ from one compilation of a function to the next, so two texts cannot be compared. The
code is read as a graph instead. Each global, function, block and instruction is a *node*, whose
*label* is its text without names. Each label is hashed together with those of the nodes that it
refers to, again and again, until that tells no more nodes apart. A constant thus counts together
with the place where it is used.
"""

import hashlib
import re
from collections.abc import Iterator
from typing import NamedTuple

_NAME = r'(?:"[^"]*"|[-\w.$]+)'
# A string's contents may look like a name, so strings are matched too.
_TOKEN = re.compile(rf'c"[^"]*"|([%@]{_NAME})')
_DEFINITION = re.compile(rf"\s*([%@]{_NAME}) = (.*)")
_BLOCK = re.compile(rf"({_NAME}):")
_INCOMING = re.compile(r"\[ (.*?) \]")  # A value of a phi, with the block that it comes from.
_NUMBERS = re.compile(r",? ![\w.]+ !\d+| #\d+")  # Of metadata and attributes.
# The globals for Python's exceptions, which may hold the names of functions.
_MESSAGE = re.compile(r'@"?\.const\.(pickle|missing Environment)')
_SERIAL = re.compile(r"B\d+v\d+|0x[0-9a-f]+")  # In a function's name, after its own.
_LIST_OF_CASES = re.compile(r"\[\n(.*?)\n  \]", re.DOTALL)

_Key = tuple[str, str]  # The function that a name is local to, if any, and the name.


class _Node(NamedTuple):
    label: str
    operands: list[_Key]  # In order.
    sources: list[_Key]  # In no order: the ways into a block, or the values of a phi.


def fingerprint(code: str) -> str:
    """Return a digest that is equal for two modules if they are the same graph."""
    nodes = _graph(code)
    labels = {key: _digest(node.label) for key, node in nodes.items()}

    def refined(key: _Key) -> str:
        # What the module only declares, such as a function of libm, is known by its name.
        operands, sources = ([labels.get(x, x[1]) for x in keys] for keys in nodes[key][1:])
        return _digest(labels[key], *operands, *sorted(sources))

    distinct = -1
    while distinct < (distinct := len(set(labels.values()))):
        labels = {key: refined(key) for key in nodes}
    return _digest(*sorted(labels.values()))


def _graph(code: str) -> dict[_Key, _Node]:
    nodes: dict[_Key, _Node] = {}
    function = block = ""

    def add(name: str, text: str, *places: str) -> _Key:
        """Add a node that refers to its places, and to all that its text names."""
        names = [*places, *filter(None, _TOKEN.findall(text))]
        label = _TOKEN.sub(lambda token: "_" if token[1] else token[0], text)
        nodes[key(name)] = _Node(label, list(map(key, names)), [])
        return key(name)

    def key(name: str) -> _Key:
        return "" if name.startswith("@") else function, name

    jumps: list[tuple[_Key, _Key]] = []
    for number, line in enumerate(_lines(code)):
        defined = _DEFINITION.match(line)
        name, text = defined.groups() if defined else (f"line {number}", line)
        if line.startswith("define"):
            function, *parameters = filter(None, _TOKEN.findall(line))
            for position, parameter in enumerate(parameters):
                add(parameter, f"parameter {position}", function)
            add(function, _SERIAL.split(function)[0].lstrip('@"'))
            add(block := "entry", "entry", function)
        elif heading := _BLOCK.match(line):
            add(block := f"%{heading[1]}", "block", function)
        elif text.startswith("phi "):
            phi = nodes[add(name, _INCOMING.sub("", text).rstrip(", "), block)]
            for position, incoming in enumerate(_INCOMING.findall(text)):
                phi.sources.append(add(f"{name} {position}", incoming))
        elif line.startswith(" "):
            add(name, text, block)
            for position, target in enumerate(re.findall(rf"label (%{_NAME})", text)):
                jumps.append((add(f"{name} {position}", f"way {position}", name), key(target)))
        elif line.startswith("@"):
            add(name, "message" if _MESSAGE.match(name) else text)
    for jump, target in jumps:
        nodes[target].sources.append(jump)
    return nodes


def _lines(code: str) -> Iterator[str]:
    """Return the lines with one instruction each, and without what is numbered anew."""
    joined = _LIST_OF_CASES.sub(lambda cases: " ".join(cases[1].split()), code)
    for line in joined.splitlines():
        yield line if line.startswith("@") else _NUMBERS.sub("", line)


def _digest(*parts: str) -> str:
    return hashlib.blake2b("\n".join(parts).encode(), digest_size=16).hexdigest()
