"""Run seeded mutations of the `onnx` package's node cases through `isobit run`.

Each must give outputs or an error, and never a panic or a hang. The mutations keep a
file well formed, so that they reach the mapping of every op.

Usage: mutations.py ISOBIT [COUNT [SEED]]
"""

import collections
import os
import random
import subprocess
import sys
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from node_cases import as_array, is_in_scope
from onnx.backend.test.loader import load_model_tests

SECONDS = 60
SMALL = [-3, -2, -1, 0, 1, 2, 3, 4, 5, 7]
HUGE = [2**31 - 1, 2**31, -(2**31), 2**40, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -1.0, 0.5, 1.7, 3.0, 1e-30, 1e30, float("inf"), float("nan")]
Arrays = dict[str, Any]


def integer(rng: random.Random) -> int:
    return rng.choice(HUGE if rng.random() < 0.2 else SMALL)


def change_attribute(rng: random.Random, node: Any) -> None:
    """Sets an attribute that the op has, whether or not the node gives it."""
    schema = onnx.defs.get_schema(node.op_type)
    name, declared = rng.choice(sorted(schema.attributes.items()))
    old = next((a for a in node.attribute if a.name == name), None)
    ints = list(old.ints) if old and old.ints else [1] * rng.randint(1, 4)
    ints[rng.randrange(len(ints))] = integer(rng)
    kind = onnx.defs.OpSchema.AttrType
    values = {kind.INT: integer(rng), kind.INTS: ints, kind.FLOAT: rng.choice(FLOATS)}
    if old:
        node.attribute.remove(old)
    if declared.type in values:
        node.attribute.append(onnx.helper.make_attribute(name, values[declared.type]))


def change_array(rng: random.Random, x: Any) -> Any:
    x = x.copy()
    if x.size and x.size < 30 and rng.random() < 0.5:
        value = integer(rng) if x.dtype.kind == "i" else rng.choice(FLOATS)
        x.flat[rng.randrange(x.size)] = np.array(value).astype(x.dtype)
        return x
    shape = list(x.shape)
    place = rng.randrange(len(shape) + 1)
    shape[place : place + rng.choice([0, 1, 1, 1])] = rng.choice(
        [[], [0], [1], [2], [5]]
    )
    return np.resize(x, shape)


def mutate(rng: random.Random, case: Any) -> tuple[Any, Arrays]:
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    graph = model.graph
    arrays = {i.name: as_array(x) for i, x in zip(graph.input, case.data_sets[0][0])}
    for value in (*graph.input, *graph.output):
        value.type.tensor_type.ClearField("shape")
    for _ in range(rng.choice([1, 1, 2, 3])):
        node, choice = rng.choice(graph.node), rng.random()
        has_schema = onnx.defs.has(node.op_type)
        if (
            choice < 0.4
            and has_schema
            and onnx.defs.get_schema(node.op_type).attributes
        ):
            change_attribute(rng, node)
        elif choice < 0.85 and arrays:
            name = rng.choice(list(arrays))
            arrays[name] = change_array(rng, arrays[name])
        elif choice < 0.93 and node.input:
            node.input[rng.randrange(len(node.input))] = rng.choice(["", *arrays])
        else:
            model.opset_import[0].version = rng.randint(7, 29)
    # Constants take other paths than inputs do, and int64 ones can be wide.
    for declared in list(graph.input):
        if (
            rng.random() < 0.4
            and declared.type.tensor_type.elem_type != onnx.TensorProto.BFLOAT16
        ):
            graph.initializer.append(
                onnx.numpy_helper.from_array(arrays.pop(declared.name), declared.name)
            )
            graph.input.remove(declared)
    return model, arrays


def attempt(isobit: str, stem: Path, model: Any, arrays: Arrays) -> str:
    """Gives `ran`, `refused`, or what went wrong."""
    files = [stem.with_suffix(suffix) for suffix in (".onnx", ".npz")]
    files[0].write_bytes(model.SerializeToString())
    np.savez(files[1], **arrays)
    command = [isobit, "run", *map(str, files), "--threads", "1"]
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, timeout=SECONDS, check=False
        )
    except subprocess.TimeoutExpired:
        return f"it took more than {SECONDS} s"
    if done.returncode not in (0, 2):
        return f"exit code {done.returncode}: {done.stderr.strip()[:300]}"
    return "refused" if done.returncode else "ran"


def cases_by_op() -> list[list[Any]]:
    with warnings.catch_warnings(action="ignore"):
        cases = load_model_tests(kind="node")
    groups = collections.defaultdict(list)
    for case in cases:
        assert case.model is not None
        if is_in_scope(case.model.graph) and len(case.model.graph.node) == 1:
            groups[case.model.graph.node[0].op_type].append(case)
    return list(groups.values())


def main() -> int:
    isobit, *numbers = sys.argv[1:]
    count = int(numbers[0]) if numbers else 2000
    first = int(numbers[1]) if numbers[1:] else 0
    groups = cases_by_op()
    # An op with many cases has many ways to go wrong.
    weights = [len(cases) ** 0.5 for cases in groups]

    def trial(seed: int) -> str:
        rng = random.Random(seed)
        case = rng.choice(rng.choices(groups, weights)[0])
        with tempfile.TemporaryDirectory() as folder, np.errstate(all="ignore"):
            outcome = attempt(isobit, Path(folder, "case"), *mutate(rng, case))
        if outcome in ("ran", "refused"):
            return outcome
        print(f"seed {seed}, from {case.name}: {outcome}", flush=True)
        return "failed"

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        counts = collections.Counter(pool.map(trial, range(first, first + count)))
    print(dict(counts))
    return 1 if counts["failed"] or counts["ran"] < count / 10 else 0


if __name__ == "__main__":
    sys.exit(main())
