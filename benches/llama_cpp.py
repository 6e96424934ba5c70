"""Compare isobit with llama.cpp, interleaved, on the same model and threads.

Rounds on a shared machine differ widely, so the two take turns and the result is a
ratio of medians. Exits with 1 if isobit is below 0.9 times llama.cpp's speed or above
1.3 times its peak memory. Linux only.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from typing import Any, NamedTuple


class Round(NamedTuple):
    prefill: float
    decode: float
    memory: float


def run(command: list[str]) -> tuple[Any, float]:
    """The command's JSON output, and its peak resident memory in MiB."""
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        sys.exit(f"failed: {' '.join(command)}")
    return json.loads(output), usage.ru_maxrss / 1024


def isobit(args: argparse.Namespace) -> Round:
    sizes = ["--prefill", "512", "--decode", "128", "--repeat", "1"]
    options = ["--model", args.model, "--threads", args.threads, "--json"]
    result, memory = run([args.isobit, "bench", "--no-energy", *sizes, *options])
    return Round(result["prefill_tok_s"], result["decode_tok_s"], memory)


def llama_cpp(args: argparse.Namespace) -> Round:
    sizes = ["-p", "512", "-n", "128", "-r", "1"]
    options = ["-m", args.gguf, "-t", args.threads, "-o", "json"]
    (prefill, decode), memory = run([args.llama_bench, *sizes, *options])
    return Round(prefill["avg_ts"], decode["avg_ts"], memory)


def summary(values: list[float]) -> str:
    return f"{statistics.median(values):.4g} ({min(values):.4g}–{max(values):.4g})"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--isobit", default="target/release/isobit")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--llama-bench", required=True)
    parser.add_argument("--gguf", required=True, help="the same model, in f16")
    parser.add_argument("--threads", default="2")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()

    rounds = [(isobit(args), llama_cpp(args)) for _ in range(args.rounds)]
    print("| | isobit | llama.cpp | Ratio |\n|---|---|---|---|")
    labels = ["Prefill 512, tokens/s", "Decode 128, tokens/s", "Peak memory, MiB"]
    ratios = []
    for column, label in enumerate(labels):
        ours, theirs = ([pair[side][column] for pair in rounds] for side in (0, 1))
        ratios.append(statistics.median(ours) / statistics.median(theirs))
        print(f"| {label} | {summary(ours)} | {summary(theirs)} | {ratios[-1]:.2f} |")
    ratio = Round(*ratios)
    return 0 if min(ratio.prefill, ratio.decode) >= 0.9 and ratio.memory <= 1.3 else 1


if __name__ == "__main__":
    sys.exit(main())
