"""Time decoding with and without metering, in turn, against a fake RAPL counter that steps every millisecond.

The counter runs in both arms. Exits with 1 if a hash differs or the metered arm was not measured.
"""

import argparse
import os
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path

from timing import run, summary

PROMPT = "Write a long story about a lighthouse keeper."


def tick(zone: Path) -> None:
    """Draws 30 W. The number keeps its width, so one write replaces it."""
    file = os.open(zone / "energy_uj", os.O_WRONLY | os.O_CREAT)
    start = time.perf_counter()
    while True:
        os.pwrite(file, b"%012d\n" % int(30e6 * (time.perf_counter() - start)), 0)
        time.sleep(0.001)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--isobit", default="target/release/isobit")
    parser.add_argument("--rounds", type=int, default=31)
    args = parser.parse_args()

    folder = tempfile.TemporaryDirectory()
    zone = Path(folder.name) / "intel-rapl:0"
    zone.mkdir()
    (zone / "name").write_text("package-0\n")
    (zone / "max_energy_range_uj").write_text("262143328850\n")
    threading.Thread(target=tick, args=[zone], daemon=True).start()
    os.environ["ISOBIT_POWERCAP"] = str(zone.parent)

    arms: dict[str, list[str]] = {"metered": [], "not metered": ["--no-energy"]}
    rates: dict[str, list[float]] = {name: [] for name in arms}
    hashes, sources = set(), set()
    for number in range(args.rounds):
        for name in sorted(arms, reverse=number % 2 == 1):
            result = run(
                [
                    args.isobit,
                    "generate",
                    PROMPT,
                    "--max-tokens",
                    "128",
                    "--json",
                    *arms[name],
                ]
            )[0]
            rates[name].append(result["decode_tok_s"])
            hashes.add(result["hash"])
            if result["energy"]:
                sources.add(result["energy"]["decode"]["total"]["source"])

    for name, found in rates.items():
        print(f"{name:<12} {summary(found)} tokens/s")
    metered, plain = (statistics.median(found) for found in rates.values())
    print(
        f"metering takes {plain / metered:.3f} times as long; {len(hashes)} hash, labelled {', '.join(sources)}"
    )
    return int(len(hashes) != 1 or sources != {"measured"})


if __name__ == "__main__":
    sys.exit(main())
