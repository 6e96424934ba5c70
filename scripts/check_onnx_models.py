"""Check ONNX exports against PyTorch in f64, with onnxruntime's error as the measure.

Each must also have the same bytes at any thread count and instruction set, and a row the
same alone as in a batch.

Usage: check_onnx_models.py ISOBIT FOLDER [REGEX]
"""

import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from onnx_exports import REAL, SEEDED, OneOutput, Source, export

# The most that our RMS error may be, in units of onnxruntime's. A small model has few outputs, so its ratio varies more.
REAL_LIMIT, SEEDED_LIMIT = 1.25, 2.0

Arrays = dict[str, Any]


class Runner:
    def __init__(self, isobit: str, model: Path, folder: Path) -> None:
        self.isobit, self.model, self.folder = isobit, model, folder

    def __call__(self, inputs: Arrays, *options: str) -> Any:
        given, result = self.folder / "inputs.npz", self.folder / "output.npy"
        np.savez(given, **inputs)
        command = [
            self.isobit,
            "run",
            str(self.model),
            str(given),
            "-o",
            str(result),
            *options,
        ]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode != 0:
            raise AssertionError(done.stderr.strip())
        return np.load(result)


def expect_same(what: str, found: Any, expected: Any) -> None:
    if found.shape != expected.shape or found.tobytes() != expected.tobytes():
        raise AssertionError(f"the bytes differ {what}")


def error_ratio(
    source: Source, model: Path, inputs: Arrays, ours: Any
) -> tuple[float, float]:
    """Our RMS error relative to the output's size, and over onnxruntime's."""
    wide = [
        torch.from_numpy(x.astype("f8") if x.dtype == "f4" else x)
        for x in inputs.values()
    ]
    with torch.no_grad():
        truth = OneOutput(source).double()(*wide).numpy()
    theirs = onnxruntime.InferenceSession(model).run(None, inputs)[0]
    our_error, their_error, size = (
        float(np.sqrt(np.mean(x**2))) for x in (ours - truth, theirs - truth, truth)
    )
    return our_error / size, our_error / their_error


def check_invariance(run: Runner, inputs: Arrays, whole: Any, isas: list[str]) -> None:
    for threads in ("1", "3", "7"):
        expect_same(f"on {threads} threads", run(inputs, "--threads", threads), whole)
    last = {name: x[-1:] for name, x in inputs.items()}
    alone = run(last)
    if len(whole) > 1 and alone.shape[1:] == whole.shape[1:] and len(alone) == 1:
        expect_same("for a row alone", alone, whole[-1:])
    for isa in isas:
        expect_same(f"with --isa {isa}", run(last, "--isa", isa), alone)


def check_padding(run: Runner, inputs: Arrays) -> None:
    """Real tokens keep their bits whatever follows them, across the chunks of rules 3 and 4."""
    first = {name: x[:1] for name, x in inputs.items()}
    alone = run(first)
    length = alone.shape[1]
    for extra, token in ((1, 0), (17, 1234), (113, 0), (300, 77)):
        padded = {
            name: np.pad(
                x, [(0, 0), (0, extra)], constant_values=token * (name == "input_ids")
            )
            for name, x in first.items()
        }
        expect_same(f"before {extra} tokens of padding", run(padded)[:, :length], alone)


def instruction_sets(isobit: str) -> list[str]:
    def works(isa: str) -> bool:
        command = [
            isobit,
            "bench",
            "--op",
            "neg",
            "--shape",
            "1",
            "--no-energy",
            "--isa",
            isa,
        ]
        return subprocess.run(command, capture_output=True, check=False).returncode == 0

    return [isa for isa in ("scalar", "avx2", "avx512", "neon") if works(isa)]


def main() -> int:
    isobit, folder, only = sys.argv[1], Path(sys.argv[2]), "".join(sys.argv[3:])
    folder.mkdir(parents=True, exist_ok=True)
    onnxruntime.set_default_logger_severity(3)
    isas = instruction_sets(isobit)
    jobs = [(name, source, 20, REAL_LIMIT) for name, source in REAL.items()]
    jobs += [
        (name, source, opset, SEEDED_LIMIT)
        for name, source in SEEDED.items()
        for opset in source.opsets
    ]
    failures = 0
    for name, source, opset, limit in jobs:
        label = name if name in REAL else f"{name}, opset {opset}"
        if not re.search(only, label):
            continue
        inputs = {name: x.numpy() for name, x in source.inputs(3).items()}
        try:
            model = export(name, source, folder, opset)
            run = Runner(isobit, model, folder)
            ours = run(inputs)
            error, ratio = error_ratio(source, model, inputs, ours)
            if not ratio <= limit:
                raise AssertionError(
                    f"its error of {error:.1e} is {ratio:.2f} times onnxruntime's"
                )
            check_invariance(run, inputs, ours, isas)
            if name == "minilm":
                check_padding(run, inputs)
            print(
                f"ok      {label}: RMS error {error:.1e}, {ratio:.2f} times onnxruntime's",
                flush=True,
            )
        except Exception as error:  # noqa: BLE001
            failures += 1
            print(f"FAILED  {label}: {' '.join(str(error).split())[:400]}", flush=True)
    print(f"instruction sets: {', '.join(isas)}")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
