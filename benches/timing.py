"""Run commands in turn, and sum up what they measured. Linux only."""

import json
import math
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

Figures = dict[str, float]
# For each contestant and each of its figures, a value from every round.
Samples = dict[str, dict[str, list[float]]]


class Finished(NamedTuple):
    output: bytes
    seconds: float
    peak_mib: float


def fail(message: str) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(2)


def execute(command: Sequence[object]) -> Finished:
    """Exits with the command's errors if it fails."""
    words, start = [str(word) for word in command], time.perf_counter()
    with (
        tempfile.TemporaryFile("w+", errors="replace") as errors,
        subprocess.Popen(
            words, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=errors
        ) as process,
    ):
        assert process.stdout is not None
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        if status != 0:
            errors.seek(0)
            fail(f"{' '.join(words)} failed:\n{errors.read()[-2000:]}")
    # A child starts with its parent's peak, so only a higher one is its own.
    is_own = usage.ru_maxrss > resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return Finished(output, seconds, usage.ru_maxrss / 1024 if is_own else math.nan)


def run(command: Sequence[object]) -> tuple[Any, float]:
    """The command's JSON output, and its peak resident memory in MiB."""
    finished = execute(command)
    return json.loads(finished.output), finished.peak_mib


def in_turn(contestants: Mapping[str, Callable[[], Figures]], rounds: int) -> Samples:
    """A shared machine's speed drifts, so only runs that took turns can be compared."""
    samples: Samples = {name: defaultdict(list) for name in contestants}
    for number in range(rounds):
        # Reversing the order keeps anyone from always following the same other.
        for name in list(contestants)[:: -1 if number % 2 else 1]:
            for figure, value in contestants[name]().items():
                samples[name][figure].append(value)
    return samples


def summary(values: list[float]) -> str:
    """The median, and the range if there is one."""
    middle = statistics.median(values)
    places = sum(middle < limit for limit in (100, 10, 1))
    spread = f" ({min(values):.{places}f}–{max(values):.{places}f})"
    return f"{middle:.{places}f}" + spread * (len(values) > 1)
