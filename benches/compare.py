"""Compare isobit with its peers, interleaved, on the same models and threads.

Prints a table as it goes, and draws a plot. Exits with 1 if a ratio misses its target,
which CONTRIBUTING.md lists, and with 2 on an error.
"""

import argparse
import os
import sys
import traceback
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import embeddings
import onnx_models
import quantised
import serving
from contests import BINARIES, Bench, Model, Rows
from report import HEADER, Row, plot
from timing import fail, in_turn, summary

MODELS = [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M")]
GENERAL = {
    "matmul": Bench.matmul,
    "rows": Bench.rows,
    "compile": Bench.compiling,
    "onnx": onnx_models.contest,
    "embed": embeddings.contest,
}
Contests = dict[str, Callable[[Model], Rows]]
ON_MODELS: Contests = {
    "16-bit": Model.sixteen_bits,
    "q8_0": Model.q8_0,
    "depth": Model.depth,
    "memory": Model.memory,
    "start": Model.start,
    "training": Model.training,
    "growth": Model.growth,
    "crowded": Model.crowded,
    "serve": serving.contest,
}
ON_QUANTISED: Contests = {
    "quantised": quantised.speed,
    "quantised-batch": quantised.together,
    "quantised-memory": quantised.memory,
    "divergence": quantised.divergence,
}


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("benches/peers", description=__doc__)
    names = [*GENERAL, *ON_MODELS, *ON_QUANTISED]
    add = parser.add_argument
    add(
        "--only",
        nargs="+",
        choices=names,
        default=names,
        metavar="CONTEST",
        help=f"from: {', '.join(names)}",
    )
    add(
        "--model",
        nargs="+",
        default=MODELS,
        metavar="ID",
        help="Llama models on Hugging Face (default: SmolLM2 135M and 360M)",
    )
    add(
        "--quantised-model",
        default="HuggingFaceTB/SmolLM2-1.7B-Instruct",
        metavar="ID",
        help="the model of the last four contests (default: SmolLM2 1.7B)",
    )
    add("--threads", type=positive, default=2, help="default: 2")
    add("--rounds", type=positive, default=5, help="default: 5")
    add(
        "--plot",
        type=Path,
        default=BINARIES.parent / "peers.svg",
        help="an .svg or .png file (default: target/peers.svg)",
    )
    add("--tools", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    has_folder = args.plot.parent.is_dir() or args.plot == parser.get_default("plot")
    if args.plot.suffix not in (".svg", ".png") or not has_folder:
        parser.error("--plot must name an .svg or .png file in a folder that exists")
    return args


def processor() -> str:
    lines = (
        line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines()
    )
    facts = {name.strip(): value.strip() for name, _, value in lines}
    family = [f"{key} {facts[key]}" for key in ("cpu family", "model") if key in facts]
    return ", ".join([facts.get("model name", os.uname().machine), *family])


def main() -> int:
    args, rows = arguments(), list[Row]()
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < args.threads:
        fail(f"there are only {len(cores)} cores for {args.threads} threads")
    if args.tools is None:
        # `benches/peers` has the options checked before it installs anything.
        return 0
    # Everyone gets the same cores, and no spare ones.
    os.sched_setaffinity(0, cores[: args.threads])
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    bench = Bench(args.tools, args.threads, args.rounds)
    plan = [(name, ON_MODELS) for name in args.model]
    plan.append((args.quantised_model, ON_QUANTISED))
    models = []
    try:
        for name, contests in plan:
            if wanted := [contests[key] for key in contests if key in args.only]:
                models.append((Model(bench, name), wanted))
    except (OSError, ValueError) as error:
        fail(f"cannot fetch a model: {error}")

    title = f"{processor()}; threads: {args.threads}, rounds: {args.rounds}"
    limits = in_turn({"": lambda: bench.machine(1024)}, args.rounds)[""]
    print(f"{title}\n")
    print(f"FMA peak {summary(limits['gflop_s'])} GFLOP/s,", end=" ")
    print(f"reading {summary(limits['gb_s'])} GB/s\n\n{HEADER}", flush=True)

    def show(row: Row, prefix: str = "") -> None:
        print(row.line(), flush=True)
        rows.append(replace(row, work=prefix + row.work))

    for name, general in GENERAL.items():
        for row in general(bench) if name in args.only else ():
            show(row)
    for model, wanted in models:
        print(f"| *{model.short}* {'| ' * 4}|", flush=True)
        for row in (row for contest in wanted for row in contest(model)):
            show(row, f"{model.short.removesuffix('-Instruct')}: ")
    plot(rows, title, args.plot)
    print(f"\nThe plot is {args.plot}.")
    missed = [row for row in rows if row.missed]
    for row in missed:
        print(f"Missed: {row.shortfall()}", file=sys.stderr)
    return 1 if missed else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except Exception:  # noqa: BLE001
        # Python's own exit code would pass for a missed target.
        fail(traceback.format_exc())
