"""The table of calls and their adjoints in docs/calls.md."""

from mpiad.rules.collectives import KINDS
from mpiad.rules.table import RULES


def markdown() -> str:
    operations = sorted((rule.name, rule.prose) for rule in RULES.values() if rule.prose)
    collectives = [(name, kind.prose) for name, kind in KINDS.items()]
    return "\n".join(
        f"| {heading} | Its adjoint |\n|---|---|\n"
        + "".join(f"| `{name}` | {prose} |\n" for name, prose in rows)
        for heading, rows in (("Operation", operations), ("Collective", collectives))
    )
