"""Run the node cases of the `onnx` package through `isobit run`.

A case in scope must pass with the package's own tolerances, or be refused with a message
that names its op. Any other case may also be refused. Each case that passes leaves a
receipt, which the other backends must then verify, so their bytes are equal.

Usage: node_cases.py ISOBIT [--backend NAME]... [--only REGEX] [--pin]
"""

import argparse
import collections
import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests
from onnx.reference import ReferenceEvaluator

PINNED = Path(__file__).with_name("mapping-v1.txt")
LEAST_PASSED = 1250
# NumPy's own functions make some inputs, and their last bits differ between processors.
LEAST_PINNED_SHARE = 0.9
IN_SCOPE_TYPES = {"FLOAT", "FLOAT16", "BFLOAT16", "INT32", "INT64", "BOOL"}
OUT_OF_SCOPE_OPS = re.compile(
    r"If|Loop|Scan|.*Sequence(?<!ReverseSequence).*|Optional.*|Random.*|Bernoulli|Multinomial"
)


@dataclass
class Outcome:
    name: str
    in_scope: bool
    verdict: str
    detail: str = ""
    inputs_hash: str = ""
    outputs_hash: str = ""


def nodes(graph: Any) -> Iterator[Any]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from nodes(attribute.g)


def is_in_scope(graph: Any) -> bool:
    types = [
        value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)
    ]
    names = {onnx.TensorProto.DataType.Name(code) for code in types}
    ops = (node.op_type for node in nodes(graph))
    return names <= IN_SCOPE_TYPES and not any(map(OUT_OF_SCOPE_OPS.fullmatch, ops))


def as_array(value: Any) -> Any:
    """NumPy's files cannot hold bfloat16, so isobit takes and gives it as float32."""
    if isinstance(value, onnx.TensorProto):
        value = onnx.numpy_helper.to_array(value)
    if not isinstance(value, np.ndarray | np.generic):
        return np.zeros(0)
    return value.astype("f4") if value.dtype.name == "bfloat16" else np.asarray(value)


def difference(case: Any, found: Any, expected: Any) -> str:
    """What keeps the outputs from being as expected, or an empty text."""
    for info, value in zip(case.model.graph.output, expected):
        is_bf16 = info.type.tensor_type.elem_type == onnx.TensorProto.BFLOAT16
        rtol = max(case.rtol, 2**-6) if is_bf16 else case.rtol
        try:
            np.testing.assert_allclose(
                found[info.name], as_array(value), rtol, case.atol, strict=True
            )
        except AssertionError as error:
            return " ".join(str(error).split())[:400]
    return ""


def judge(case: Any, inputs: Any, found: Any) -> tuple[str, str]:
    """A few expanded cases expect more precision than their own nodes have in f32.

    Such a case is `unattainable` if the package's own evaluator misses it too, and gives what isobit does.
    """
    expected = case.data_sets[0][1]
    problem = difference(case, found, expected)
    if not problem:
        return "passed", ""
    if "_expanded" in case.name:
        theirs = ReferenceEvaluator(case.model).run(None, inputs, intermediate=True)
        outputs = [theirs[info.name] for info in case.model.graph.output]
        if difference(case, theirs, expected) and not difference(case, found, outputs):
            return "unattainable", problem
    return "wrong", problem


def run(isobit: str, folder: Path, case: Any) -> Outcome:
    graph = case.model.graph
    outcome = Outcome(case.name, is_in_scope(graph), "passed")
    model, inputs, outputs, receipt = (
        folder / f"{case.name}.{suffix}" for suffix in ("onnx", "in.npz", "npz", "json")
    )
    model.write_bytes(case.model.SerializeToString())
    arrays = {i.name: as_array(x) for i, x in zip(graph.input, case.data_sets[0][0])}
    np.savez(inputs, **arrays)
    command = [isobit, "run", model, inputs, "-o", outputs, "--receipt", receipt]
    done = subprocess.run(
        [*map(str, command), "--json", "--threads", "1"],
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )
    if done.returncode != 0:
        outcome.detail = done.stderr.replace(f"{model}: ", "").strip()
        reason = (
            "does not support: |is not supported|these are supported|it supports|fit in"
        )
        is_named = done.returncode == 2 and re.search(reason, outcome.detail)
        outcome.verdict = "refused" if is_named else "wrong"
        return outcome
    with np.load(outputs) as found:
        outcome.verdict, outcome.detail = judge(case, arrays, found)
    given = model.read_bytes() + b"".join(x.tobytes() for x in arrays.values())
    outcome.inputs_hash = hashlib.sha256(given).hexdigest()[:8]
    outcome.outputs_hash = json.loads(done.stdout)["hash"][:16]
    return outcome


def check_pinned(passed: list[Outcome], pin: bool) -> list[str]:
    """Lines are only ever added to the file, for cases that it lacks."""
    lines = PINNED.read_text(encoding="utf-8").splitlines()
    pinned = {line.split()[0]: line.split()[1:] for line in lines if line[0] != "#"}
    problems, compared = [], 0
    for case in passed:
        inputs_hash, outputs_hash = pinned.get(case.name, ("", ""))
        if not inputs_hash and pin:
            lines.append(f"{case.name} {case.inputs_hash} {case.outputs_hash}")
        elif not inputs_hash:
            problems.append(f"{case.name} is not pinned; add it with --pin")
        elif inputs_hash == case.inputs_hash:
            compared += 1
            if outputs_hash != case.outputs_hash:
                problems.append(f"{case.name} no longer has its pinned bits")
    print(f"{compared} of {len(passed)} had their pinned inputs, and were compared")
    if pin:
        PINNED.write_text("\n".join(lines) + "\n", encoding="utf-8")
    elif compared < LEAST_PINNED_SHARE * len(passed):
        problems.append("too few cases had their pinned inputs")
    return problems


def check_backend(isobit: str, folder: Path, backend: str, count: int) -> list[str]:
    command = [isobit, "verify", str(folder), "--json", "--backend", *backend.split()]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    verdicts = [json.loads(line) for line in done.stdout.splitlines()]
    failed = [verdict for verdict in verdicts if not verdict["holds"]]
    print(f"{len(verdicts) - len(failed)} of {count} have the same bytes on {backend}")
    problems = [
        f"{backend}: {v['receipt']}: {v.get('error') or v['message']}" for v in failed
    ]
    if len(verdicts) != count:
        problems.append(f"{backend} verified {len(verdicts)}: {done.stderr[-500:]}")
    return problems


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("isobit")
    parser.add_argument("--backend", action="append", default=[])
    parser.add_argument("--only", default="")
    parser.add_argument("--pin", action="store_true")
    args = parser.parse_args()
    with warnings.catch_warnings(action="ignore"):
        cases = [
            c for c in load_model_tests(kind="node") if re.search(args.only, c.name)
        ]

    with (
        tempfile.TemporaryDirectory() as name,
        ThreadPoolExecutor(os.cpu_count()) as pool,
    ):
        folder = Path(name)
        outcomes = list(pool.map(lambda case: run(args.isobit, folder, case), cases))
        problems = [f"{o.name}: {o.detail}" for o in outcomes if o.verdict == "wrong"]
        ran = [outcome for outcome in outcomes if outcome.outputs_hash]
        for backend in args.backend or ["reference"]:
            problems += check_backend(args.isobit, folder, backend, len(ran))

    problems += check_pinned([o for o in ran if o.verdict == "passed"], args.pin)
    in_scope = [outcome for outcome in outcomes if outcome.in_scope]
    refusals = (
        re.sub("`test_.*?`", "…", o.detail) for o in in_scope if o.verdict == "refused"
    )
    for reason, count in collections.Counter(refusals).most_common():
        print(f"{count:4} {reason}")
    counts = collections.Counter(outcome.verdict for outcome in in_scope)
    others = collections.Counter(o.verdict for o in outcomes if not o.in_scope)
    print(f"of {len(in_scope)} in scope: {dict(counts)}; of the others: {dict(others)}")
    if counts["passed"] < LEAST_PASSED and not args.only:
        problems.append(f"fewer than {LEAST_PASSED} passed")
    print(*problems, sep="\n", file=sys.stderr)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
