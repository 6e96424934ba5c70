"""Time a 256-token generation and the verifying of its receipt, in turn.

Exits with 1 if the receipt does not hold.
"""

import argparse
import statistics
import sys
import time
from typing import Any

from timing import run, summary

PROMPT = "Write a long story about a lighthouse keeper."
TOKENS = 256


def timed(command: list[str]) -> tuple[Any, float]:
    start = time.perf_counter()
    return run(command)[0], time.perf_counter() - start


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--isobit", default="target/release/isobit")
    parser.add_argument("--keep", required=True, help="where to write the receipt")
    parser.add_argument("--threads", default="2")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()

    shared = ["--threads", args.threads, "--json"]
    generate = [args.isobit, "generate", PROMPT, "--receipt", args.keep, *shared]
    loaded: tuple[list[float], list[float]] = ([], [])
    whole: tuple[list[float], list[float]] = ([], [])
    for _ in range(args.rounds):
        made, making = timed([*generate, "--max-tokens", str(TOKENS)])
        verdict, verifying = timed([args.isobit, "verify", args.keep, *shared])
        if len(made["tokens"]) != TOKENS or not verdict["holds"]:
            sys.exit(f"{len(made['tokens'])} tokens; {verdict['message']}")
        reading = len(made["prompt_tokens"]) / made["prefill_tok_s"]
        loaded[0].append(reading + (TOKENS - 1) / made["decode_tok_s"])
        loaded[1].append(verdict["seconds"])
        whole[0].append(making)
        whole[1].append(verifying)

    print("| Seconds | Generating | Verifying | Ratio |\n|---|---|---|---|")
    for label, (a, b) in [("With the model loaded", loaded), ("Whole command", whole)]:
        ratio = statistics.median(a) / statistics.median(b)
        print(f"| {label} | {summary(a)} | {summary(b)} | {ratio:.2f} |")
    return 0


if __name__ == "__main__":
    sys.exit(main())
