"""The Python model of requests against the native library, on random schedules.

A second copy of the library is given a stand-in for MPI, which notes every post. So the test sees
the order in which adjoints really go out, and chooses what each wildcard matches.
"""

import collections
import ctypes
import random
import shutil
import struct

import pytest

from mpiad.mpi_table import KINDS
from mpiad.request_model import AdjointOrder, Posted, RequestError, RequestTable
from mpiad.runtime import native
from mpiad.runtime.requests import PACKED

PROC_NULL, ANY = -2, -1
RANKS, COMMS, TAGS = 2, 2, 2  # So few that channels are shared.
ROOM = 4096  # Bytes, more than any message has.
DUAL = {"send": "receive", "receive": "send", "collective": "collective"}

INT, POINTER = ctypes.c_int, ctypes.POINTER(ctypes.c_int)


class Native:
    """A communicator's handle is its number, and that of its duplicate is `COMMS` more."""

    def __init__(self, folder):
        self.library = ctypes.CDLL(shutil.copy(native.library()._name, folder))
        self.library.mpiad_text.restype = ctypes.c_char_p
        self.posts, self.status = [], (0, 0, 0, 0)
        message = [ctypes.c_void_p, INT, INT, INT, INT, INT, POINTER]
        self.functions = {
            "Isend": (message, lambda _, n, __, *to: self.note("send", to[2], *to[:2], n)),
            "Irecv": (message, lambda _, n, __, *to: self.note("receive", to[2], *to[:2], n)),
            "Iallreduce": (
                [ctypes.c_void_p, ctypes.c_void_p, INT, INT, INT, INT, POINTER],
                lambda *args: self.note("collective", args[5], 0, 0, args[2]),
            ),
            "Test": ([POINTER] * 3, self.test),
            "Get_elements_x": (
                [POINTER, INT, ctypes.POINTER(ctypes.c_int64)],
                lambda s, _, out: self.give(out, s[2]),
            ),
            "Test_cancelled": ([POINTER] * 2, lambda s, out: self.give(out, s[3])),
        }
        mpi = native._Library(handle_size=4, status_size=16, tag_offset=4, tag_bound=TAGS)
        mpi.proc_null, mpi.any_source, mpi.any_tag = PROC_NULL, ANY, ANY
        for name, (types, function) in self.functions.items():
            self.functions[name] = ctypes.CFUNCTYPE(INT, *types)(function)
            setattr(mpi, name, ctypes.cast(self.functions[name], ctypes.c_void_p))
        self.call("start", ctypes.byref(mpi), ctypes.c_double(60), ctypes.c_double(60))
        self.call("set_datatype", 0, ctypes.c_uint64(0), 1)
        self.call("add_operator", ctypes.c_uint64(0))
        for comm in range(2 * COMMS):
            self.call("add_comm", ctypes.c_uint64(comm), *native.integers(range(RANKS)), 0)
        self.buffer = ctypes.create_string_buffer(ROOM)
        self.address = ctypes.c_void_p(ctypes.addressof(self.buffer))
        self.site = ctypes.create_string_buffer(b"here")

    def note(self, *post):
        self.posts.append(post)
        return 0

    def give(self, pointer, *numbers):
        for place, number in enumerate(numbers):
            pointer[place] = number
        return 0

    def test(self, request, is_done, status):
        return self.give(is_done, 1) + self.give(status, *self.status)

    def call(self, name, *args):
        if (result := getattr(self.library, f"mpiad_{name}")(*args)) < 0:
            self.library.mpiad_take_error()
            raise RequestError(self.library.mpiad_text().decode())
        return result

    def open_tape(self):
        tape = self.call("open_tape", ctypes.c_double(0))
        for comm in range(COMMS):
            self.call("set_adjoint_comm", tape, comm, COMMS + comm)
        return tape

    def post(self, tape, role, comm, peer, tag, size, reverses):
        packed = self.packed(comm, tape, reverses, size, peer, tag)
        if role != "collective":
            return self.call("isend" if role == "send" else "irecv", packed)
        allreduce = struct.pack("9q", list(KINDS).index("allreduce"), 0, 0, 1, 1, 0, 0, size, size)
        return self.call("icollective", packed, allreduce, None)

    def packed(self, comm, tape, request, size, peer=0, tag=0):
        site, data = ctypes.addressof(self.site), ctypes.addressof(self.address)
        return PACKED.pack(site, comm, 0, tape, request, data, size, peer, tag, 0)

    def wait(self, tape, role, comm, number, size, status):
        self.status = status
        name = {"send": "wait_send", "receive": "wait_recv", "collective": "wait_collective"}[role]
        self.call(name, self.packed(comm, tape, number, size if role == "collective" else ROOM))

    def settle(self, tape):
        self.call("settle_tape", tape)

    def close_tape(self, tape):
        self.call("close_tape", tape)


class Model:
    """The same methods on a `RequestTable`."""

    def __init__(self):
        self.table, self.posts = RequestTable(PROC_NULL), []
        self.close_tape = self.table.close_tape

    def post(self, tape, role, comm, peer, tag, size, reverses):
        envelope = peer, tag, size
        if role != "collective":
            envelope = self.table.envelope(tape, reverses, *envelope)

        def start():
            if envelope[0] != PROC_NULL:
                self.posts.append((role, comm + COMMS * bool(reverses), *envelope))

        posted = Posted(role, comm, envelope, None)
        return abs(self.table.post(posted, start, tape, bool(reverses), reverses))

    def wait(self, tape, role, comm, number, size, status):
        def irecv(send):
            self.post(tape, "receive", comm, 0, 0, 0, send)

        posted = self.table.claim(number, role, tape, number < 0, irecv)
        if role == "receive":
            self.table.arrive(posted, *status)

    def settle(self, tape):
        self.table.settle(tape)


Message = collections.namedtuple("Message", "number role comm size status tape")


class Schedule:
    """Makes each call on both sides, which must post the same and fail alike."""

    def __init__(self, folder):
        self.native, self.model = Native(folder), Model()
        self.seen = collections.Counter()

    def both(self, method, *args):
        outcomes = []
        for side in (self.native, self.model):
            side.posts.clear()
            try:
                outcomes.append(getattr(side, method)(*args))
            except RequestError as error:
                outcomes.append(" ".join(str(error).split()))
        real, modelled = outcomes
        assert self.native.posts == self.model.posts
        if isinstance(modelled, str):
            assert str(real).endswith(modelled)  # The library puts the rank and the line first.
            self.seen[modelled.partition(".")[0]] += 1
        else:
            assert real == modelled
        self.seen["released together"] += len(self.native.posts) > 1
        self.seen["posted by a wait"] += method == "wait" and bool(self.native.posts)
        return modelled

    def run(self, rng, misuse):
        """A forward sweep and two reverse ones. `misuse` is the chance of each kind of mistake."""
        self.tape = tape = self.native.open_tape()
        self.model.table.open_tape(tape)
        events = self.forward(rng, misuse)
        if isinstance(self.both("settle", tape), str):  # A request is still open.
            events = events[: rng.randrange(4)]
        for _ in range(2):
            for is_post, message in reversed(events):
                if rng.random() >= misuse:
                    self.reverse(is_post, message, rng, misuse)
            self.both("settle", tape)
        self.both("close_tape", tape)
        if misuse:
            self.both("settle", tape)

    def forward(self, rng, misuse):
        events, open_ = [], []
        for size in range(1, rng.randrange(2, 30)):  # Its size tells a message from the others.
            open_.append(self.post(rng, size, 0 if rng.random() < 0.1 else self.tape))
            events.append((True, open_[-1]))
            while open_ and rng.random() < 0.4:
                events += self.wait(open_.pop(rng.randrange(len(open_))), rng, misuse)
        for message in rng.sample(open_, len(open_)):
            if rng.random() >= (0.3 if message.role == "send" else misuse):
                events += self.wait(message, rng, misuse)
        return [event for event in events if event[1].tape or rng.random() < misuse]

    def post(self, rng, size, tape):
        role, comm = rng.choice(["send", "receive"] * 2 + ["collective"]), rng.randrange(COMMS)
        peer, tag = rng.randrange(RANKS), rng.randrange(TAGS)
        status = peer, tag, size, rng.random() < 0.05
        room = size
        if role == "collective":
            peer = tag = 0
        elif rng.random() < 0.1:
            peer = PROC_NULL
        elif role == "receive":
            peer, tag, room = rng.choice([peer, ANY]), rng.choice([tag, ANY]), rng.randint(size, 99)
        number = self.both("post", tape, role, comm, peer, tag, room, 0)
        return Message(number, role, comm, size, status, tape)

    def wait(self, message, rng, misuse):
        number, role, comm, size, status, tape = message
        if rng.random() < misuse:
            wrong = rng.choice([other for other in DUAL if other != role])
            self.both("wait", self.tape, wrong, comm, number, size, status)
        for _ in range(1 + (rng.random() < misuse)):
            self.both("wait", tape, role, comm, number, size, status)
        return [(False, message)]

    def reverse(self, is_post, message, rng, misuse):
        number, role, comm, size, status, _ = message
        for _ in range(1 + (rng.random() < misuse)):
            if is_post:
                self.both("wait", self.tape, DUAL[role], comm, -number, size, status)
            else:
                self.both("post", self.tape, DUAL[role], comm, 0, 0, size, number)


@pytest.mark.sanitized
def test_adjoints_go_out_in_the_native_order(tmp_path):
    schedule = Schedule(tmp_path)
    for seed in range(200):
        schedule.run(random.Random(seed), misuse=0)
    assert set(schedule.seen) == {"released together", "posted by a wait"}
    assert min(schedule.seen.values()) > 50


@pytest.mark.sanitized
def test_misuse_gets_the_native_errors(tmp_path):
    schedule = Schedule(tmp_path)
    for seed in range(200):
        schedule.run(random.Random(seed), misuse=0.1)
    assert {text for text, count in schedule.seen.items() if count > 10} >= {
        "this request is not open",
        "this request was posted outside the differentiated function",
        "never waited for",
        "its turn on the channel never came: the sweeps ran out of order",
        "the tape of its forward sweep is gone",
    }


def test_every_channel_is_reversed_exactly_and_as_early_as_it_can_be():
    rng = random.Random(0)
    for _ in range(100):
        channels = {message: rng.randrange(3) for message in range(12)}
        order, ready, gone = AdjointOrder(channels), set(), []
        for message in rng.sample(range(12), 12):
            ready.add(message)
            gone += order.release(message)
            assert set(gone) == {
                m
                for m in ready
                if all(n in ready for n in range(m, 12) if channels[n] == channels[m])
            }
        for channel in range(3):
            on_it = [message for message in gone if channels[message] == channel]
            assert on_it == sorted(on_it, reverse=True)
