"""Validate receipts of each kind against docs/receipt.schema.json.

Usage: check_receipt_schema.py ISOBIT
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from jsonschema import Draft202012Validator

ROOT = Path(__file__).resolve().parent.parent
RELEASED = ROOT / "conformance/released/v1"
CHAT = {"id": 1, "messages": [{"role": "system", "content": "Be brief."}], "top_p": 0.9}
RELU = '<opset_import: ["": 18]> g (float[2] x) => (float[2] y) { y = Relu(x) }'


def make_receipts(isobit: Path, folder: Path) -> list[Path]:
    (folder / "chat.jsonl").write_text(json.dumps(CHAT))
    onnx.save(onnx.parser.parse_model(RELU), folder / "relu.onnx")
    np.save(folder / "x.npy", np.ones(2, "f4"))
    model = ["--model", str(RELEASED / "model")]
    train = [
        "train",
        "--data",
        str(RELEASED / "training.jsonl"),
        "--seq=8",
        "--steps=2",
    ]
    commands = [
        ["run", "relu.onnx", "x.npy", "--receipt=onnx.json"],
        [
            "generate",
            "hi",
            "--model=random:tiny",
            "--max-tokens=2",
            "--receipt=one.json",
        ],
        ["generate", "--prompts=chat.jsonl", *model, "--receipt=lines"],
        [
            *train,
            *model,
            "-oa",
            "--cosine",
            "--keep-checkpoints",
            "--receipt=adamw.json",
        ],
        [
            *train,
            *model,
            "-ob",
            "--optimizer=sgd",
            "--no-shuffle",
            "--receipt=sgd.json",
        ],
        [*train, *model, "-oc", "--lora=2", "--save-dtype=bf16", "--receipt=lora.json"],
        ["generate", "hi", "--raw", "--lora-adapter=c", "--receipt=adapted.json"],
    ]
    for command in commands:
        subprocess.check_output([isobit, *command], cwd=folder)
    names = ["one.json", "lines/line-1.json", "adamw.json", "sgd.json", "onnx.json"]
    names += ["lora.json", "adapted.json"]
    return [folder / name for name in names]


def main() -> None:
    schema = json.loads((ROOT / "docs/receipt.schema.json").read_text())
    Draft202012Validator.check_schema(schema)
    validator = Draft202012Validator(schema)
    with tempfile.TemporaryDirectory() as folder:
        paths = make_receipts(Path(sys.argv[1]).resolve(), Path(folder))
        for path in paths:
            validator.validate(json.loads(path.read_text(encoding="utf-8")))
    if validator.is_valid(json.loads((RELEASED / "training-receipt.json").read_text())):
        sys.exit("the schema takes a receipt of format 1")
    print(f"{len(paths)} receipts match the schema")


if __name__ == "__main__":
    main()
