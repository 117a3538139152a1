"""How the calls of a function were served, why, and where their time went."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

_MOST_REASONS = 100


@dataclass
class Statistics:
    """One rank's calls. Each is counted once, in one of the first four fields."""

    recorded: int = 0
    replayed: int = 0
    replayed_and_run: int = 0  # The function ran too, unrecorded, for its effects.
    traced: int = 0
    unwound: int = 0  # Of the recorded ones, those whose own run served as the forward sweep.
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
        self.unwound += other.unwound
        for reason, count in other.reasons.items():
            has_room = reason in self.reasons or len(self.reasons) < _MOST_REASONS
            self.reasons[reason if has_room else "Others"] += count
        for phase, seconds in other.seconds.items():
            self.seconds[phase] = self.seconds.get(phase, 0.0) + seconds

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        """Count the block's time for a phase, less what blocks inside it count for theirs."""
        start = time.perf_counter() - sum(self.seconds.values())
        try:
            yield
        finally:
            spent = time.perf_counter() - sum(self.seconds.values()) - start
            self.seconds[phase] = self.seconds.get(phase, 0.0) + spent

    def __str__(self) -> str:
        counts = {
            "recorded": self.recorded,
            "replayed": self.replayed,
            "replayed and run": self.replayed_and_run,
            "traced": self.traced,
        }
        kinds = ", ".join(f"{count} {name}" for name, count in counts.items() if count)
        calls = "1 call" if self.calls == 1 else f"{self.calls} calls"
        lines = [f"{calls}: {kinds}" if kinds else "No calls"]
        if self.unwound:
            lines[0] += f" ({self.unwound} with the run as the forward sweep)"
        lines += [f"{count:8} x {reason}" for reason, count in self.reasons.most_common()]
        longest_first = sorted(self.seconds.items(), key=lambda item: -item[1])
        lines += [f"{seconds:8.3f} s {phase}" for phase, seconds in longest_first]
        return "\n".join(lines)
