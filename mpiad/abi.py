"""The numbers and the structures that Python and the native library must agree on.

native/write_abi.py turns these lists, and those of `mpi_table`, into the header abi.h when the
library is built. An operation's number is its place in its list. The build has neither JAX nor MPI,
so this module imports nothing else.
"""

from mpiad import mpi_table

# The instructions of native/scalars.cc. After the first two these are NumPy's names. "single"
# rounds to float32; all else is in double precision.
SCALAR_OPERATIONS = """
    given single add subtract multiply divide power remainder hypot arctan2 copysign maximum minimum
    negative absolute square sqrt cbrt exp expm1 log log2 log10 log1p
    sin cos tan arcsin arccos arctan sinh cosh tanh
""".split()  # noqa: SIM905

# The rows of an array tape, which native/array_rows.h describes. They begin with the same ones.
ARRAY_OPERATIONS = [
    *SCALAR_OPERATIONS,
    *("less", "less_equal", "equal", "not_equal", "where", "sum", "contract", "mirror"),
    *("write", "pick", "put", "add_at", "flat_tape", "post", "wait"),
]
# The functions of native/packed.h that its posts and waits call.
ARRAY_CALLS = "isend", "irecv", "icollective", "wait_send", "wait_recv", "wait_collective"
ARRAY_AXES = 8  # The most that a row may have.

# The steps of a loop of native/fused.cc, and by NumPy's codes the types that it loads and stores.
LOOP_OPERATIONS = """
    load gather constant store increase decrease scatter
    add subtract multiply divide maximum minimum negative absolute sqrt single
    less less_equal equal not_equal where add_product subtract_product
    signed share alarmed cleared guarded
""".split()  # noqa: SIM905
LOOP_TYPES = {"d": "double", "f": "float", "l": "int64", "i": "int32", "?": "bool"}

# The custom calls. `mpi_wait_send` runs `WaitSend` of native/handlers.h, and so on.
HANDLERS = (*mpi_table.PRIMITIVES, "fused", "require", "store", "load")

# `Fields`: what is known of a custom call when it is compiled, as 64-bit integers. Looking each up
# by name would take longer than a small message does.
CALL_FIELDS = (
    *("comm", "datatype", "itemsize", "adjoint", "bytes", "mode", "blocks"),
    *("kind", "root", "op", "in_turns"),
    *("terms", "balance"),  # A collective's checksums.
    *("site_start", "site_length"),  # In the attribute `sites`.
    *("operand", "result"),  # Where its own begin, among those of a fused call.
    *("post", "wait"),  # The step of a fused call that is its other half, or -1.
)
# An entry of the attribute `operands` is an integer operand itself, or this plus a buffer's place.
PASSED = 1 << 32

# The message that comes before one which JAX's own differentiation has made. Only a receive of
# bytes may take it. Its length is a multiple of every dtype's size, or MPI itself might abort.
HERALD = "mpiad:derivative"

# `Library`: the MPI that mpi4py loaded. It has the addresses of these functions, then these handles
# in 64 bits, and then these integers in 32.
MPI_FUNCTIONS = (
    *("Isend", "Issend", "Irecv", "Iprobe", "Test", "Cancel"),
    *("Test_cancelled", "Get_elements_x", "Error_string"),
    *(row.method("nonblocking", row.packed_variant).name for row in mpi_table.KINDS.values()),
)
MPI_HANDLES = ("byte", "uint64", "sum")
MPI_INTEGERS = (
    *("handle_size", "status_size", "source_offset", "tag_offset"),
    *("proc_null", "any_source", "any_tag", "tag_bound", "world_rank"),
)
