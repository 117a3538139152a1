"""What a function uses besides its differentiated arguments, and so whether it can be replayed.

A `Survey` walks all that the function's code can name, before the run and before each later call. A
`Witness` watches the run for the rest: files, clocks, random numbers, output, and libraries that it
knows nothing of. What it finds is its `Testimony`.
"""

from mpiad.capture.outside.snapshot import MOST_COPIED, Snapshot, arrays, can_vary, size
from mpiad.capture.outside.survey import Hints, Obstacle, Survey
from mpiad.capture.outside.testimony import Testimony
from mpiad.capture.outside.witness import Witness, are_warnings_errors, has_messages

__all__ = [
    "MOST_COPIED",
    "Hints",
    "Obstacle",
    "Snapshot",
    "Survey",
    "Testimony",
    "Witness",
    "are_warnings_errors",
    "arrays",
    "can_vary",
    "has_messages",
    "size",
]
