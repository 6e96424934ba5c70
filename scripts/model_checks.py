"""What check_models.py and check_gguf.py share: seeded models, isobit and a report."""

import argparse
import json
import shutil
import subprocess
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import torch
import transformers

GPT2 = "openai-community/gpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENIZER_FILES = "tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt"

# Whether a check passed, and its figures.
Outcome = tuple[bool, str]


@dataclass(frozen=True)
class Seeded:
    """A small model with a real tokenizer, which llama.cpp's converter insists on."""

    config: dict[str, Any]
    dtype: Any
    tokenizer: str = SMOLLM2
    shard_size: str = "1GB"


DECODER = {
    "vocab_size": 49152,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "max_position_embeddings": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
SEEDED = {
    "seeded-qwen2": Seeded(
        {
            **DECODER,
            "model_type": "qwen2",
            "hidden_size": 96,
            "intermediate_size": 160,
            "tie_word_embeddings": True,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
        },
        torch.float16,
    ),
    "seeded-qwen3": Seeded(
        {
            **DECODER,
            "model_type": "qwen3",
            "hidden_size": 64,
            "head_dim": 32,
            "intermediate_size": 160,
            "tie_word_embeddings": False,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
        },
        torch.bfloat16,
    ),
    # K-quants need rows that are multiples of 256. The original context is so short
    # that some frequencies are kept, some blended and some divided.
    "seeded-llama": Seeded(
        {
            **DECODER,
            "model_type": "llama",
            "hidden_size": 256,
            "intermediate_size": 512,
            "attention_bias": True,
            "mlp_bias": True,
            "tie_word_embeddings": False,
            "rope_parameters": {
                "rope_type": "llama3",
                "rope_theta": 5e5,
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 64,
            },
        },
        torch.bfloat16,
        shard_size="26MB",
    ),
    "seeded-gpt2": Seeded(
        {
            "model_type": "gpt2",
            "n_embd": 64,
            "n_head": 4,
            "n_layer": 2,
            "n_positions": 512,
            "n_ctx": 512,  # The converter reads this one.
            "attn_pdrop": 0.0,
            "embd_pdrop": 0.0,
            "resid_pdrop": 0.0,
        },
        torch.float32,
        tokenizer=GPT2,
    ),
}


def download(name: str) -> Path:
    patterns = ["*.json", "*.txt", "model.safetensors"]
    return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns))


def made(path: Path, make: Callable[[Path], None]) -> Path:
    """Makes a file or folder unless it exists. An interrupted one is never reused."""
    if not path.exists():
        unfinished = path.with_name(f"unfinished-{path.name}")
        make(unfinished)
        unfinished.rename(path)
    return path


def seeded_folder(
    name: str, work: Path, other_tokenizer: Callable[[], Any] | None = None
) -> Path:
    seeded = SEEDED[name]

    def make(folder: Path) -> None:
        config = transformers.AutoConfig.for_model(**seeded.config)
        if other_tokenizer:
            tokenizer = other_tokenizer()
            tokenizer.save_pretrained(folder)
            config.vocab_size = len(tokenizer)
            config.bos_token_id = tokenizer.bos_token_id
            config.eos_token_id = tokenizer.eos_token_id
        else:
            source = download(seeded.tokenizer)
            folder.mkdir(exist_ok=True)
            for file in TOKENIZER_FILES:
                shutil.copyfile(source / file, folder / file)
        model = transformers.AutoModelForCausalLM.from_config(config)
        # The usual start, with norms of 1 and biases of 0, would hide their misuse.
        torch.manual_seed(0)
        for key, weight in model.named_parameters():
            if weight.ndim == 2:
                torch.nn.init.normal_(weight, 0.0, config.hidden_size**-0.5)
            else:
                torch.nn.init.normal_(weight, 0.0 if key.endswith("bias") else 1.0, 0.2)
        model.to(seeded.dtype).save_pretrained(folder, max_shard_size=seeded.shard_size)

    return made(work / name, make)


class CommandError(Exception):
    def __init__(self, result: subprocess.CompletedProcess[str]) -> None:
        self.code, self.message = result.returncode, result.stderr.strip()
        last_lines = " ".join(self.message.splitlines()[-3:])
        super().__init__(f"exit code {self.code}: {last_lines}")


def run(*command: object) -> str:
    words = [str(word) for word in command]
    result = subprocess.run(words, capture_output=True, encoding="utf-8", check=False)
    if result.returncode != 0:
        raise CommandError(result)
    return result.stdout


@dataclass(frozen=True)
class Isobit:
    binary: str
    scratch: Path

    def json(self, command: str, model: str | Path, *options: object) -> Any:
        output = run(self.binary, command, "--json", "--model", model, *options)
        return json.loads(output)

    def logits(
        self, model: str | Path, prompt: str | list[int], *options: object
    ) -> Any:
        """The command's JSON, with the logits as "values"."""
        path = self.scratch / "logits.npy"
        if isinstance(prompt, str):
            words = ["--", prompt]
        else:
            words = ["--tokens", ",".join(map(str, prompt))]
        result = self.json("logits", model, "-o", path, *options, *words)
        return {**result, "values": np.load(path)}


def same_hash(hashes: dict[str, str]) -> Outcome:
    distinct = set(hashes.values())
    if len(distinct) == 1:
        return True, f"{distinct.pop()[:16]} from {', '.join(hashes)}"
    return False, ", ".join(f"{name} {value[:16]}" for name, value in hashes.items())


class Report:
    """Prints a line for each check. A command that fails ends only its own check."""

    def __init__(self) -> None:
        self.failed = False

    def check(self, name: str, check: Callable[..., Outcome], *inputs: Any) -> None:
        try:
            passed, figures = check(*inputs)
        except CommandError as error:
            passed, figures = False, str(error)
        self.failed |= not passed
        print(f"{'ok  ' if passed else 'FAIL'} {name}: {figures}", flush=True)


def argument_parser(about: str | None, names: Iterable[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=about, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("isobit", metavar="ISOBIT", help="the binary to check")
    parser.add_argument(
        "--backend",
        action="append",
        default=["cpu", "reference"],
        help="a backend to check besides cpu and reference; may be repeated",
    )
    parser.add_argument(
        "--only",
        action="append",
        choices=list(names),
        metavar="NAME",
        help="one of %(choices)s; may be repeated",
    )
    return parser


def hide_progress() -> None:
    transformers.logging.disable_progress_bar()
    huggingface_hub.utils.disable_progress_bars()
