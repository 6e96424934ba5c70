"""Recompute the pinned hashes from the documentation alone.

The pages are docs/contract.md, docs/contract-training.md and docs/ops.md. This program
and the `contract` package share no code with isobit, so they check that those pages
define the bits. Change them only from the pages. They need numpy, blake3 and gguf.
"""

import math
import re
import sys
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from blake3 import blake3
from contract import blocks, fused, statistics, tape
from contract.composites import COMPOSITES, call
from contract.forward import F32, I32, Array, bits, cast, mul_high, random_bits
from contract.optimisers import adamw, update
from contract.tape import Value, backward

PINNED = Path(__file__).resolve().parent.parent / "contract-v1.txt"
OPS = {**tape.OPS, **statistics.OPS, "adamw": adamw}


def tensor_hash(x: Array, dtype: str) -> bytes:
    if dtype == "f16":
        data = np.where(np.isnan(x), 0x7E00, x.astype("f2").view("u2")).astype("<u2")
    elif dtype == "bf16":
        data = (bits(x) >> 16).astype("<u2")
    elif dtype == "f32":
        data = bits(x).astype("<i4")
    else:
        data = x.astype("<i4" if dtype == "i32" else "u1")
    text = len(dtype).to_bytes(8, "little") + dtype.encode()
    shape = np.array([x.ndim, *x.shape], "<u8").tobytes()
    return blake3(text + shape + data.tobytes()).digest()


def make_blocks(dtype: str, sizes: str, stream: int) -> blocks.Blocks:
    shape = [int(size) for size in sizes.split(",")]
    kind = gguf.GGMLQuantizationType[dtype.upper()]
    byte_shape = gguf.quants.quant_shape_to_byte_shape(shape, kind)
    words = random_bits(np.array([1, 0, stream, 0]), math.prod(byte_shape))
    data = words.astype("u1").reshape(byte_shape)
    tensor = blocks.read(dtype, shape, data)
    # The format's makers define these values, so the page must agree with their package.
    theirs = gguf.quants.dequantize(data, kind)
    if not np.array_equal(bits(tensor.widened()), bits(theirs)):
        raise ValueError(f"the page and the gguf package disagree on {dtype}")
    return tensor


def make_input(dtype: str, sizes: str, fill: str, stream: int) -> Array:
    if dtype in blocks.SIZES:
        return make_blocks(dtype, sizes, stream).widened()
    shape = [int(size) for size in sizes.split(",") if size]
    words = random_bits(np.array([1, 0, stream, 0]), math.prod(shape))
    if fill.startswith("2^"):
        x = cast((words >> 8).astype(F32) / 2**23 * F32(2.0 ** int(fill[2:])), dtype)
    elif fill.startswith("("):
        listed = np.array([float(value) for value in fill.strip("()").split(",")])
        x = np.resize(listed, words.shape).astype(I32 if dtype == "i32" else F32)
    elif fill != "bits":
        low, high = map(int, fill.split(".."))
        x = cast(low + mul_high(words, np.array(high - low + 1)), dtype)
    else:
        x = {
            "f32": words.view(F32),
            "f16": words.astype("u2").view("f2").astype(F32),
            "bf16": (words << 16).view(F32),
            "i32": words,
            "bool": words & 1 == 1,
        }[dtype]
    return x.reshape(shape)


def attribute(text: str) -> object:
    if text[0].isalpha():
        return {"true": True, "false": False}.get(text, text)
    if "," in text:
        return tuple(map(int, text.split(",")))
    return int(text) if text.lstrip("-").isdigit() else float(text)


def gradients(op: str, inputs: list[Array], attributes: dict[str, Any]) -> list[Array]:
    """No op with a gradient has a float output after its first."""
    leaves = [Value(x) for x in inputs]
    y = call(op, *leaves, **attributes)
    u = make_input("f32", ",".join(map(str, y.data.shape)), "2^0", 100)
    return backward(y, u, [x for x in leaves if x.data.dtype == F32])


def run(op: str, inputs: list[Array], attributes: dict[str, Any]) -> list[Array]:
    if op in OPS:
        result = OPS[op](*inputs, **attributes)
        return list(result) if isinstance(result, tuple) else [result]
    return [call(op, *map(Value, inputs), **attributes).data]


KINDS = {"gradient": gradients, "edge": gradients, "update": update}


def compute(case: str) -> str:
    words = case.split()
    kind, op = words[:2] if words[0] in KINDS else ("", words[0])
    if kind != "update" and op not in (*OPS, *COMPOSITES, *fused.OPS):
        return "an unimplemented op"
    attributes = {k: attribute(v) for k, v in re.findall(r"(\w+)=(\S+)", case)}
    specs = re.findall(r"(\w+)\[([\d,]*)\]:(\S+)", case)
    inputs = [make_input(t, shape, fill, s) for s, (t, shape, fill) in enumerate(specs)]
    if op in fused.OPS:
        stored = [
            make_blocks(dtype, shape, stream) if dtype in blocks.SIZES else x
            for stream, ((dtype, shape, _), x) in enumerate(
                zip(specs, inputs, strict=True)
            )
        ]
        outputs = fused.OPS[op](*stored, **attributes)
    else:
        outputs = KINDS.get(kind, run)(op, inputs, attributes)
    kept = specs[0][0] if op in ("reshape", "stop_gradient", "copy") else "f32"
    floats = "f32" if kind else str(attributes.get("dtype", kept))
    names = {"float32": floats, "int32": "i32", "bool": "bool"}
    hashes = (tensor_hash(x, names[x.dtype.name]) for x in outputs)
    return blake3(b"".join(hashes)).hexdigest()


def main() -> int:
    passed = failed = 0
    for line in PINNED.read_text(encoding="utf-8").splitlines():
        if not line.strip() or line.startswith("#"):
            continue
        case, expected = line.split(" -> ")
        with np.errstate(all="ignore"):
            actual = compute(case)
        if actual == expected:
            passed += 1
        else:
            failed += 1
            print(f"{case}\n  expected {expected}\n  got      {actual}")
    print(f"{passed} passed, {failed} failed")
    return 1 if failed or not passed else 0


if __name__ == "__main__":
    sys.exit(main())
