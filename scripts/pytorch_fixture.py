"""Record PyTorch's f64 logits for SmolLM2, and measure f32 errors against them.

    python scripts/pytorch_fixture.py                  rewrites the fixture
    python scripts/pytorch_fixture.py --against ISOBIT compares every logit of 600 tokens

Needs torch, transformers and numpy.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROOT = Path(__file__).resolve().parent.parent
FIXTURE = ROOT / "isobit/tests/fixtures/smollm2-f64.json"
TEXT = (
    "Floating-point addition is not associative, so a sum depends on the order of its "
    "terms. A runtime that picks the order by batch size, thread count or instruction "
    "set gives a different answer on each machine. Fixing the order costs little: "
    "vectors can run across outputs instead of along the sum. In 1985, IEEE 754 made "
    "each single operation exact; what remains is to agree on which operations to do, "
    "and when. def dot(a, b): return sum(x * y for x, y in zip(a, b)) is one such "
    "agreement, though a slow one. Why is the sky blue? Because air scatters short "
    "wavelengths more than long ones, as Rayleigh showed in the nineteenth century."
)
# The fixture keeps every this-many-th column of the vocabulary.
STRIDE = 1021


def rope_frequencies(rope: dict[str, Any], head_dim: int) -> Any:
    pairs = torch.arange(0, head_dim, 2, dtype=torch.float64)
    plain = rope["rope_theta"] ** (-pairs / head_dim)
    if rope["rope_type"] == "default":
        return plain
    if rope["rope_type"] != "llama3":
        raise ValueError(f"no f64 form of {rope['rope_type']} RoPE")
    turns = rope["original_max_position_embeddings"] * plain / (2 * torch.pi)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    return kept * plain + (1 - kept) * plain / rope["factor"]


def lift_to_f64(model: Any) -> None:
    """Even in an f64 model, transformers computes RMS norm and RoPE in f32."""

    def norm(self: Any, x: Any) -> Any:
        mean_square = x.pow(2).mean(-1, keepdim=True)
        return self.weight * x * torch.rsqrt(mean_square + self.variance_epsilon)

    def angles(self: Any, x: Any, position_ids: Any) -> tuple[Any, Any]:
        head_dim = 2 * len(self.inv_freq)
        frequencies = rope_frequencies(model.config.rope_parameters, head_dim)
        half = position_ids[..., None].double() * frequencies
        whole = torch.cat([half, half], -1)
        return whole.cos(), whole.sin()

    for module in model.modules():
        if type(module).__name__.endswith("RMSNorm"):
            module.forward = norm.__get__(module)
        elif type(module).__name__.endswith("RotaryEmbedding"):
            module.forward = angles.__get__(module)


def logits(tokens: list[int], dtype: Any, name: str | Path = MODEL) -> Any:
    # Eager attention would compute its softmax in f32.
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=dtype, attn_implementation="sdpa"
    )
    if dtype == torch.float64:
        lift_to_f64(model)
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].double().numpy()


def rms_error(values: Any, truth: Any) -> float:
    """Each position's mean error is removed, since softmax does not see it."""
    error = values - truth
    return float(np.sqrt(np.mean((error - error.mean(-1, keepdims=True)) ** 2)))


def write_fixture(tokens: list[int]) -> None:
    truth = logits(tokens, torch.float64)[:, ::STRIDE]
    fixture = {
        "made_by": f"torch {torch.__version__}, transformers {transformers.__version__}",
        "text": TEXT,
        "tokens": tokens,
        "stride": STRIDE,
        "pytorch_f32_rms_error": rms_error(
            logits(tokens, torch.float32)[:, ::STRIDE], truth
        ),
        "logits": truth.round(8).tolist(),
    }
    FIXTURE.write_text(json.dumps(fixture, separators=(",", ":")) + "\n")


def compare(isobit: str, tokens: list[int]) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "logits.npy"
        ids = ",".join(map(str, tokens))
        command = [isobit, "logits", "--tokens", ids, "-o", str(path)]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        values = np.load(path)
    truth = logits(tokens, torch.float64)
    ours = rms_error(values, truth)
    theirs = rms_error(logits(tokens, torch.float32), truth)
    print(
        f"{len(tokens)} tokens, RMS error against f64: isobit {ours:.3e}, "
        f"PyTorch f32 {theirs:.3e}, ratio {ours / theirs:.2f}"
    )
    return ours <= theirs


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", metavar="ISOBIT", help="the binary to compare")
    isobit = parser.parse_args().against
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokens = tokenizer.encode(TEXT)
    if isobit is None:
        write_fixture(tokens)
        return 0
    # A repeated text is easy to predict, so the long prompt goes on with source code.
    longer = tokenizer.encode(TEXT + Path(__file__).read_text())[:600]
    results = [compare(isobit, prompt) for prompt in (tokens[:7], tokens, longer)]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
