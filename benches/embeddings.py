"""The contest against sentence-transformers. Both sides' times include tokenising."""

import random
import sys
import tempfile
from functools import partial
from pathlib import Path

from contests import BINARIES, Bench, Rows
from report import Row
from timing import Figures, in_turn, run

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
# A title, the number of texts, and the fewest and the most words in one.
WORK = [("sentences", 2000, 5, 25), ("passages", 300, 60, 180)]


def rate(command: list[object], texts: int) -> Figures:
    return {"rate": texts / run(command)[0]["seconds"]}


def contest(bench: Bench) -> Rows:
    words = (
        (Path(__file__).parent.parent / "LICENSE-APACHE")
        .read_text(encoding="utf-8")
        .split()
    )
    rng = random.Random(0)
    for title, count, fewest, most in WORK:
        starts = (rng.randrange(len(words) - most) for _ in range(count))
        texts = (
            " ".join(words[start : start + rng.randint(fewest, most)])
            for start in starts
        )
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "texts.txt")
            path.write_text("\n".join(texts), encoding="utf-8")
            ours = [
                BINARIES / "isobit",
                "embed",
                "--model",
                MODEL,
                "--data",
                path,
                "--truncate",
            ]
            ours += ["-o", Path(folder, "v.npy"), "--threads", bench.threads, "--json"]
            theirs = [
                sys.executable,
                Path(__file__).with_name("peer_embed.py"),
                MODEL,
                path,
                bench.threads,
            ]
            sides = {
                "ours": partial(rate, ours, count),
                "theirs": partial(rate, theirs, count),
            }
            mine, its = in_turn(sides, bench.rounds).values()
        yield Row(
            f"MiniLM, {title}/s",
            mine["rate"],
            "sentence-transformers",
            its["rate"],
            1.2,
        )
