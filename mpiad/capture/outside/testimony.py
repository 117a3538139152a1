"""What a witness reports of one run, and the checks on the files that the run has used."""

import functools
import hashlib
import math
import os
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

from mpiad.capture.outside.survey import Obstacle
from mpiad.capture.session import Call
from mpiad.errors import Site

_CLOCK_SLACK_SECONDS = 0.05  # A file's time stamp may lag behind the clock.
_MOST_READ = 1 << 28  # Bytes of a file.
_UNKNOWN_FILE = "mpiad cannot tell which file this reads"

Question = Callable[[], object]


@dataclass
class Testimony:
    """What one rank's run has done."""

    obstacle: Obstacle | None = None  # The first that was met.
    output: Site | None = None  # A line that prints, saves or draws.
    # A name under which the run has changed something that it also reads.
    keeps_state: str | None = None
    keeps_records: bool = False  # Whether it has changed something that was put aside.
    is_racy: bool = False  # Whether messages could have matched in another way.
    # Each question with its answer, by its subject.
    answers: dict[Hashable, tuple[Question, object]] = field(default_factory=dict)

    def refuse(self, reason: str, site: Site | None = None, will_pass: bool = False) -> None:
        self.obstacle = self.obstacle or Obstacle(reason, site, will_pass)

    def shows(self, site: Site) -> None:
        """Note a line with an effect that a replay would not have."""
        self.output = self.output or site

    def ask(self, subject: Hashable, question: Question) -> None:
        """Note the answer to a question. A replay needs the same one."""
        self.answers.setdefault(subject, (question, _answer(question)))

    def other_answer(self) -> Hashable:
        """The subject of a question that would now get another answer, or else None."""
        for subject, (question, answer) in self.answers.items():
            if _answer(question) != answer:
                return subject
        return None


class Files:
    """Decides for each file that a run reads whether a later call can check it for changes."""

    def __init__(self, testimony: Testimony, started: float) -> None:
        self._testimony = testimony
        self._started = started
        self._written: set[str] = set()  # Without suffixes, since a library may add one.

    def writing(self, path: str) -> None:
        self._written.add(os.path.splitext(path)[0])

    def opening(self, call: Call) -> bool:
        """Note a call that is about to open a file.

        Returns whether it opens a store that may be both read and written, such as an HDF5 file.
        """
        mode = str(call.args[1] if call.args[1:] else call.kwargs.get("mode", "r"))
        is_a_store = isinstance(call.function, type)
        only_writes = "w" in mode or "x" in mode or ("a" in mode and "+" not in mode)
        if only_writes or (is_a_store and mode != "r"):
            self._testimony.shows(call.site)
            self.writing(str(next(iter(call.things), None)))
            return is_a_store and mode.startswith(("a", "r"))
        if "+" in mode:
            self._testimony.refuse("This file is both read and written", call.site)
        self.loading(call.args, call.site)
        return False

    def loading(self, args: Sequence[object], site: Site, must_exist: bool = False) -> None:
        """Note a call that is about to read the file that its first argument names.

        The file `must_exist` if the library may look for a missing one under other names.
        """
        testimony = self._testimony
        path = args[0] if args else 0
        if not isinstance(path, str | bytes | os.PathLike):
            # A stream was opened in the function, or is one that the survey refuses.
            if isinstance(path, int):
                testimony.refuse(_UNKNOWN_FILE, site)
        elif must_exist and not os.path.exists(path):
            testimony.refuse(_UNKNOWN_FILE, site, will_pass=True)
        elif (name := os.fsdecode(path)) not in testimony.answers:
            self._check(name, site)

    def _check(self, name: str, site: Site) -> None:
        changed = os.path.getmtime(name) if os.path.exists(name) else -math.inf
        # Some file systems keep whole seconds.
        started = self._started - (1 if changed.is_integer() else _CLOCK_SLACK_SECONDS)
        if changed >= started or os.path.splitext(name)[0] in self._written:
            reason = "This reads a file that has only just been written"
            self._testimony.refuse(reason, site, will_pass=True)
        elif "://" in name or (changed > 0 and not _is_a_small_file(name)):
            reason = "This reads something that is too large to compare, or is no plain file"
            self._testimony.refuse(reason, site)
        else:
            self._testimony.ask(name, functools.partial(_digest, name))


def _answer(question: Question) -> object:
    try:
        return question()
    except OSError as error:
        return type(error)


def _is_a_small_file(path: str) -> bool:
    return os.path.isfile(path) and os.path.getsize(path) <= _MOST_READ


def _digest(path: str) -> bytes:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha1").digest()
