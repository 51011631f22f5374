"""What a row of the benchmark provides. `run.py` times it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Row:
    baseline: Callable[[], Any]
    flatspeed: Callable[[], Any]
    agree: Callable[[Any, Any], None]  # Given the two results, raises AssertionError unless they agree.
    target: float | None  # The ratio to reach.
    note: str  # The work, and anything a reader needs to judge the row.
    repeats: int = 5
    baseline_scale: float = 1.0  # For a baseline that is timed on part of the work.
    warm_up: bool = True  # False where start-up is part of the work: the checked call is then the first timed one.


class NotMeasured(Exception):
    "Raised by a row that this machine cannot run. The message is the reason."
