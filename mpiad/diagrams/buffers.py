"""What the program calls the data of a message, read from the line that sends or receives it."""

import ast
import linecache

from mpiad.errors import Site
from mpiad.mpi_model import Operation
from mpiad.mpi_table import TRANSFER_METHODS

_PARAMETERS = {"send": ("sendbuf", "sendobj", "buf", "obj"), "receive": ("recvbuf", "buf")}
_LONGEST = 40  # Letters. A longer expression would bury its sentence.


class BufferNames:
    """Parses each file once."""

    def __init__(self) -> None:
        self._calls: dict[str, list[ast.Call]] = {}

    def of(self, operation: Operation) -> str | None:
        """The expression for an operation's data, if its line has one call of that method."""
        method = TRANSFER_METHODS.get(operation.call)
        if method is None or operation.is_interpreted:
            return None
        if method.is_pickled and operation.kind == "receive":
            return None  # Its buffer only holds the pickle.
        calls = self._calls_at(operation.site, method.name)
        if len(calls) != 1 or any(isinstance(word, ast.Starred) for word in calls[0].args):
            return None
        given = dict(zip(method.parameters, calls[0].args))
        given |= {keyword.arg: keyword.value for keyword in calls[0].keywords if keyword.arg}
        for name in _PARAMETERS[operation.kind]:
            if data := given.get(name):
                if isinstance(data, ast.List | ast.Tuple) and data.elts and not method.is_pickled:
                    data = data.elts[0]  # As in `[u, MPI.DOUBLE]`.
                text = ast.unparse(data)
                return text if len(text) <= _LONGEST else None
        return None

    def _calls_at(self, site: Site, method: str) -> list[ast.Call]:
        if site.file not in self._calls:
            self._calls[site.file] = _calls_in(site.file)
        return [
            call
            for call in self._calls[site.file]
            if call.lineno <= site.line <= (call.end_lineno or 0)
            and isinstance(call.func, ast.Attribute)
            and call.func.attr == method
        ]


def _calls_in(file: str) -> list[ast.Call]:
    linecache.checkcache(file)
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:  # The file has been edited since it ran.
        return []
    return [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
