"""How the calls of a function were served, why, and where their time went."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

_MOST_REASONS = 100


@dataclass
class Statistics:
    """Of one rank. Every call is counted once, as one of the first four."""

    recorded: int = 0
    replayed: int = 0
    replayed_and_run: int = 0  # The function ran too, unrecorded, for its effects.
    traced: int = 0
    # For the calls that were not merely replayed.
    reasons: Counter[str] = field(default_factory=Counter)
    seconds: dict[str, float] = field(default_factory=dict)  # By what they were spent on.

    @property
    def calls(self) -> int:
        return self.recorded + self.replayed + self.replayed_and_run + self.traced

    @staticmethod
    def total(parts: "list[Statistics]") -> "Statistics":
        total = Statistics()
        for part in parts:
            total.add(part)
        return total

    def add(self, other: "Statistics") -> None:
        self.recorded += other.recorded
        self.replayed += other.replayed
        self.replayed_and_run += other.replayed_and_run
        self.traced += other.traced
        for reason, count in other.reasons.items():
            self.reasons[
                reason if reason in self.reasons or len(self.reasons) < _MOST_REASONS else "Others"
            ] += count
        for phase, seconds in other.seconds.items():
            self.seconds[phase] = self.seconds.get(phase, 0.0) + seconds

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        """Less what blocks inside this one count for their own phases."""
        start = time.perf_counter() - sum(self.seconds.values())
        try:
            yield
        finally:
            spent = time.perf_counter() - sum(self.seconds.values()) - start
            self.seconds[phase] = self.seconds.get(phase, 0.0) + spent

    def __str__(self) -> str:
        counts = {
            name: getattr(self, name)
            for name in ("recorded", "replayed", "replayed_and_run", "traced")
        }
        kinds = ", ".join(
            f"{count} {name.replace('_', ' ')}" for name, count in counts.items() if count
        )
        lines = (
            [f"{self.calls} calls: {kinds}" if self.calls != 1 else f"1 call: {kinds}"]
            if kinds
            else ["No calls"]
        )
        lines += [f"{count:8} x {reason}" for reason, count in self.reasons.most_common()]
        lines += [
            f"{seconds:8.3f} s {phase}"
            for phase, seconds in sorted(self.seconds.items(), key=lambda x: -x[1])
        ]
        return "\n".join(lines)
