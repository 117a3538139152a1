"""Write abi.h, the C++ side of mpiad/abi.py and mpiad/mpi_table.py, to the path that is given."""

import importlib
import sys
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType


def load(name: str) -> ModuleType:
    """Import one module without the package's `__init__`, which needs JAX, MPI and this library."""
    package = sys.modules.setdefault("mpiad", ModuleType("mpiad"))
    package.__path__ = [str(Path(__file__).resolve().parents[1] / "mpiad")]
    return importlib.import_module(f"mpiad.{name}")


def camel(name: str) -> str:
    return "".join(word.capitalize() for word in name.split("_"))


def enum(head: str, names: Iterable[str]) -> str:
    return f"enum {head} {{ {', '.join('k' + camel(name) for name in names)} }};"


def members(type: str, names: Iterable[str]) -> str:
    return " ".join(f"{type} {name.lower()};" for name in names)


def header(abi: ModuleType, table: ModuleType) -> str:
    collectives = ", ".join(f'"{name}"' for name in table.KINDS)
    handlers = " ".join(f"HANDLER(mpi_{name}, mpiad::{camel(name)})" for name in abi.HANDLERS)
    return f"""\
// Written by native/write_abi.py from mpiad/abi.py and mpiad/mpi_table.py. Edit those.
#pragma once

#include <cstdint>

namespace mpiad {{

{enum("class SendMode", table.MODES)}
{enum("StepKind", table.FUSABLE)}
{enum("class CollectiveKind", table.KINDS)}
inline constexpr const char* kCollectiveNames[] = {{{collectives}}};

struct Fields {{ {members("std::int64_t", abi.CALL_FIELDS)} }};
inline constexpr std::int64_t kPassed = {abi.PASSED};
inline constexpr char kHerald[] = "{abi.HERALD}";

struct Library {{
  {members("void*", abi.MPI_FUNCTIONS)}
  {members("std::uint64_t", abi.MPI_HANDLES)}
  {members("std::int32_t", abi.MPI_INTEGERS)}
}};

namespace scalars {{
{enum("Operation : std::int32_t", abi.SCALAR_OPERATIONS)}
}}

namespace arrays {{
{enum("class Row : std::int8_t", abi.ARRAY_OPERATIONS)}
{enum("class Function : std::int64_t", abi.ARRAY_CALLS)}
inline constexpr int kAxes = {abi.ARRAY_AXES};
}}

namespace loops {{
{enum("Operation : std::int64_t", abi.LOOP_OPERATIONS)}
{enum("Type : std::int64_t", abi.LOOP_TYPES.values())}
}}

}}  // namespace mpiad

// Applies `HANDLER(primitive, body)` to every custom call.
#define MPIAD_FOR_EACH_HANDLER(HANDLER) {handlers}
"""


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(header(load("abi"), load("mpi_table")))
