"""Check isobit's GGUF loading against files that llama.cpp converts and quantises.

LLAMA_CPP_DIR is llama.cpp's source, with its shared libraries built in build/bin.
Needs torch, transformers, sentencepiece, gguf and numpy.
"""

import ctypes
import os
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import transformers
from model_checks import (
    SEEDED,
    SMOLLM2,
    CommandError,
    Isobit,
    Outcome,
    Report,
    argument_parser,
    download,
    hide_progress,
    made,
    run,
    same_hash,
    seeded_folder,
)
from pytorch_fixture import TEXT

CONVERTED = ["smollm2", *SEEDED]
QUANTISED = {
    **{
        kind.lower(): ("seeded-llama", kind)
        for kind in (
            *("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "IQ4_NL", "IQ4_XS"),
            *("Q2_K", "Q3_K_M", "Q4_K_M", "Q5_K_M", "Q6_K"),
        )
    },
    "smollm2-q4_k_m": ("smollm2", "Q4_K_M"),
    "smollm2-q5_k_m": ("smollm2", "Q5_K_M"),
}
REFUSED = {"iq3_s": "IQ3_S", "tq2_0": "TQ2_0"}
VOCABULARIES = ["vocab-gpt-2", "vocab-llama-bpe", "vocab-llama-spm", "vocab-qwen2"]

# All are in NFC, which Qwen2's tokenizer.json applies and a GGUF does not record.
AWKWARD_TEXTS = [
    "  two spaces,\ta tab,\r\n\n\nand trailing ones   ",
    "I'LL say it's 1234567.89, or ½ of x²; they've  42",
    "naïve café q\u0301, 日本語, العربية, 🦙👩\u200d🔬 and\u00a0more",
    "<|im_start|>user\nHi<|im_end|><|endoftext|> <|im_end",
    "--flag=a_b(c[0]) != '''\\n'''",
]
PROMPT = "Why is the sky blue?"
TOKENS = [1, 49151, 504, 6376, 314, 4461, 30, 198, 0, 20000, 257, 33]
# A GGUF holds Llama 3's RoPE scaling as factors that were computed in f32.
ROPE_FACTOR_TOLERANCE = 1e-4


class QuantizeParams(ctypes.Structure):
    """The start of llama_model_quantize_params, with room for the fields after it."""

    _fields_ = (
        ("nthread", ctypes.c_int32),
        ("ftype", ctypes.c_int),
        ("output_tensor_type", ctypes.c_int),
        ("token_embedding_type", ctypes.c_int),
        ("allow_requantize", ctypes.c_bool),
        ("quantize_output_tensor", ctypes.c_bool),
        ("only_copy", ctypes.c_bool),
        ("pure", ctypes.c_bool),
        ("rest", ctypes.c_uint64 * 32),
    )


def log_errors(level: int, text: bytes, _data: int | None) -> None:
    ggml_log_level_error = 4
    if level == ggml_log_level_error:
        sys.stderr.write(text.decode(errors="replace"))


LOG = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)(log_errors)


def copy_metadata(reader: Any, writer: Any, prefix: str = "") -> None:
    written = ("GGUF.", "general.architecture", "general.file_type")
    for key, field in reader.fields.items():
        if key.startswith(prefix) and not key.startswith(written):
            writer.add_key_value(key, field.contents(), *field.types)


def finish(writer: Any) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@dataclass(frozen=True)
class Files:
    """Makes each file in `work` when it is first asked for."""

    llama_cpp: Path
    work: Path

    def qwen2_tokenizer(self) -> Any:
        """transformers splits text in Qwen2's way for any Qwen2 model, so the converter
        recognises no other vocabulary there."""
        fields = gguf.GGUFReader(self.vocabulary("vocab-qwen2")).fields
        tokens = fields["tokenizer.ggml.tokens"].contents()
        merges = fields["tokenizer.ggml.merges"].contents()
        padding_starts = tokens.index("<|im_end|>") + 1
        return transformers.Qwen2Tokenizer(
            vocab={token: index for index, token in enumerate(tokens[:padding_starts])},
            merges=[tuple(merge.split(" ")) for merge in merges],
            eos_token="<|im_end|>",
            extra_special_tokens=["<|im_start|>"],
            chat_template=fields["tokenizer.chat_template"].contents(),
        )

    def folder(self, name: str) -> Path:
        if name == "seeded-qwen2":
            return seeded_folder(name, self.work, self.qwen2_tokenizer)
        return seeded_folder(name, self.work) if name in SEEDED else download(SMOLLM2)

    def converted(self, name: str) -> Path:
        kind = "f32" if name in SEEDED else "bf16"

        def make(path: Path) -> None:
            script = self.llama_cpp / "convert_hf_to_gguf.py"
            options = ["--outtype", kind, "--outfile", path]
            run(sys.executable, script, self.folder(name), *options)

        return made(self.work / f"{name}-{kind}.gguf", make)

    def quantised(self, name: str, kind: str, pure: bool = False) -> Path:
        """Unless `pure`, llama.cpp mixes in other types, as in published files."""

        def make(path: Path) -> None:
            source = self.converted(name)
            llama = ctypes.CDLL(str(self.llama_cpp / "build/bin/libllama.so"))
            llama.llama_log_set(LOG, None)
            llama.llama_model_quantize_default_params.restype = QuantizeParams
            params = llama.llama_model_quantize_default_params()
            params.ftype, params.pure = gguf.LlamaFileType[f"MOSTLY_{kind}"], pure
            paths = os.fsencode(source), os.fsencode(path)
            if llama.llama_model_quantize(*paths, ctypes.byref(params)) != 0:
                raise RuntimeError(f"llama.cpp could not quantise {source} to {kind}")

        return made(self.work / f"{name}-{kind.lower()}.gguf", make)

    def dequantised(self, name: str, kind: str) -> Path:
        def make(path: Path) -> None:
            reader = gguf.GGUFReader(self.quantised(name, kind))
            types = {tensor.tensor_type.name for tensor in reader.tensors}
            if kind.removesuffix("_M") not in types:
                raise RuntimeError(f"the {kind} file of {name} holds only {types}")
            architecture = reader.fields["general.architecture"].contents()
            writer = gguf.GGUFWriter(path, architecture)
            copy_metadata(reader, writer)
            for tensor in reader.tensors:
                values = gguf.quants.dequantize(tensor.data, tensor.tensor_type)
                writer.add_tensor(tensor.name, values)
            finish(writer)

        return made(self.work / f"{name}-{kind.lower()}-as-f32.gguf", make)

    def vocabulary(self, name: str, suffix: str = "") -> Path:
        return self.llama_cpp / f"models/ggml-{name}.gguf{suffix}"

    def around_vocabulary(self, name: str) -> Path:
        """A minimal Llama with one of llama.cpp's test vocabularies."""

        def make(path: Path) -> None:
            width = 32
            reader = gguf.GGUFReader(self.vocabulary(name))
            size = len(reader.fields["tokenizer.ggml.tokens"].data)
            writer = gguf.GGUFWriter(path, "llama")
            writer.add_block_count(1)
            writer.add_context_length(1024)
            writer.add_embedding_length(width)
            writer.add_feed_forward_length(width)
            writer.add_head_count(1)
            writer.add_head_count_kv(1)
            writer.add_layer_norm_rms_eps(1e-5)
            copy_metadata(reader, writer, "tokenizer.")
            shapes = {"token_embd": [size, width], "output_norm": [width]}
            for part in ("attn_norm", "ffn_norm"):
                shapes[f"blk.0.{part}"] = [width]
            for part in ("q", "k", "v", "output"):
                shapes[f"blk.0.attn_{part}"] = [width, width]
            for part in ("gate", "up", "down"):
                shapes[f"blk.0.ffn_{part}"] = [width, width]
            for key, shape in shapes.items():
                writer.add_tensor(f"{key}.weight", np.full(shape, 0.125, np.float32))
            finish(writer)

        return made(self.work / f"{name}.gguf", make)


def converted_runs(isobit: Isobit, files: Files, name: str, text: str) -> list[Any]:
    models = files.converted(name), files.folder(name)
    return [isobit.logits(model, text) for model in models]


def has_rope_factors(name: str) -> bool:
    config = SEEDED[name].config if name in SEEDED else {}
    return bool(config.get("rope_parameters", {}).get("rope_type") == "llama3")


def same_ids(isobit: Isobit, files: Files, name: str) -> Outcome:
    for text in AWKWARD_TEXTS:
        file, folder = (r["tokens"] for r in converted_runs(isobit, files, name, text))
        if file != folder:
            return False, f"{text!r} is {file} in the GGUF and {folder} in the folder"
    return True, f"{len(AWKWARD_TEXTS)} texts have the folder's ids"


def same_logits(isobit: Isobit, files: Files, name: str) -> Outcome:
    file, folder = converted_runs(isobit, files, name, TEXT)
    if file["shape"] != folder["shape"]:
        return False, f"shape {file['shape']}, but the folder's is {folder['shape']}"
    difference = float(np.abs(file["values"] - folder["values"]).max())
    figures = f"{len(file['tokens'])} tokens, largest difference {difference:.1e}"
    if has_rope_factors(name):
        return difference <= ROPE_FACTOR_TOLERANCE, figures
    passed, hashes = same_hash({"GGUF": file["hash"], "folder": folder["hash"]})
    return passed, f"{figures}, {hashes}"


def same_answer(isobit: Isobit, files: Files, name: str) -> Outcome:
    # GPT-2 has no chat template.
    raw = ["--raw"] if name == "seeded-gpt2" else []
    file, folder = (
        isobit.json("generate", model, "--max-tokens", 16, *raw, PROMPT)
        for model in (files.converted(name), files.folder(name))
    )
    keys = ["prompt_tokens", "tokens", "text"]
    if not has_rope_factors(name):
        keys.append("hash")
    for key in keys:
        if file[key] != folder[key]:
            return False, f"{key} {file[key]!r}, but the folder gives {folder[key]!r}"
    return True, f"the folder's {', '.join(keys)}: {file['text'][:40]!r}"


def same_as_dequantised(
    isobit: Isobit, files: Files, name: str, kind: str, backends: list[str]
) -> Outcome:
    blocks, floats = files.quantised(name, kind), files.dequantised(name, kind)
    tokens = TOKENS if name in SEEDED else TOKENS[:3]
    hashes = {"F32": isobit.logits(floats, tokens)["hash"]}
    for backend in backends:
        hashes[backend] = isobit.logits(blocks, tokens, "--backend", backend)["hash"]
    # Decoding one token has kernels of its own.
    hashes["cpu --chunk 1"] = isobit.logits(blocks, tokens, "--chunk", 1)["hash"]
    return same_hash(hashes)


def same_with_int8(
    isobit: Isobit, files: Files, name: str, kind: str, backends: list[str]
) -> Outcome:
    model = files.quantised(name, kind)
    tokens = TOKENS if name in SEEDED else TOKENS[:3]
    runs = [("--backend", backend) for backend in backends] + [("--chunk", "1")]
    hashes = {
        " ".join(more): isobit.logits(model, tokens, "--activations=int8", *more)[
            "hash"
        ]
        for more in runs
    }
    return same_hash(hashes)


def same_in_parts(isobit: Isobit, files: Files) -> Outcome:
    whole = files.quantised("seeded-llama", "Q4_K_M")
    split = files.llama_cpp / "build/bin/llama-gguf-split"
    run(split, "--split-max-tensors", "7", whole, files.work / "parts")
    parts = sorted(files.work.glob("parts-*.gguf"))
    if len(parts) < 2:
        return False, "llama-gguf-split made one part"
    return same_hash(
        {m.name: isobit.logits(m, TOKENS)["hash"] for m in [whole, *parts]}
    )


def refusal(isobit: Isobit, files: Files, kind: str) -> Outcome:
    model = files.quantised("seeded-llama", kind, pure=True)
    try:
        isobit.logits(model, TOKENS)
    except CommandError as error:
        # The file's name holds the type too, but in lower case.
        return error.code == 2 and kind in error.message, str(error)
    return False, "it was accepted"


def vocabulary_cases(isobit: Isobit, files: Files, name: str) -> Outcome:
    model = files.around_vocabulary(name)
    # Reading as text would translate the line endings under test.
    inputs = files.vocabulary(name, ".inp").read_bytes().decode()
    texts = inputs.removesuffix("\n__ggml_vocab_test__\n").split(
        "\n__ggml_vocab_test__\n"
    )
    lines = files.vocabulary(name, ".out").read_text().splitlines()
    # The command line refuses an empty text.
    cases = [
        (text, [int(word) for word in line.split()])
        for text, line in zip(texts, lines, strict=True)
        if text
    ]
    start: list[int] | None = None
    wrong = []
    for text, expected in cases:
        ids = isobit.logits(model, text)["tokens"]
        # The cases leave out the start token, which is in every result or in none.
        if start is None:
            start = ids[:1] if ids[1:] == expected else []
        if ids != start + expected:
            wrong.append(f"{text!r} is {ids}, not {start + expected}")
    figures = f"{len(cases) - len(wrong)} of {len(cases)} cases, start token {start}"
    return not wrong, "; ".join([figures, *wrong[:3]])


def main() -> int:
    names = [*CONVERTED, *QUANTISED, *REFUSED, "parts", *VOCABULARIES]
    parser = argument_parser(__doc__, names)
    parser.add_argument("llama_cpp", metavar="LLAMA_CPP_DIR", type=Path)
    parser.add_argument(
        "--keep", metavar="DIR", type=Path, help="keep and reuse the files made here"
    )
    arguments = parser.parse_args()
    backends = list(dict.fromkeys(arguments.backend))
    hide_progress()
    report = Report()
    with tempfile.TemporaryDirectory() as scratch:
        files = Files(arguments.llama_cpp, arguments.keep or Path(scratch))
        files.work.mkdir(parents=True, exist_ok=True)
        tools = Isobit(arguments.isobit, Path(scratch)), files
        for name in dict.fromkeys(arguments.only or names):
            if name in CONVERTED:
                report.check(f"{name} ids", same_ids, *tools, name)
                report.check(f"{name} logits", same_logits, *tools, name)
                report.check(f"{name} generation", same_answer, *tools, name)
            elif name in QUANTISED:
                model, kind = QUANTISED[name]
                report.check(name, same_as_dequantised, *tools, model, kind, backends)
                report.check(
                    f"{name} int8", same_with_int8, *tools, model, kind, backends
                )
            elif name == "parts":
                report.check(name, same_in_parts, *tools)
            elif name in REFUSED:
                report.check(f"{name} refusal", refusal, *tools, REFUSED[name])
            else:
                report.check(name, vocabulary_cases, *tools, name)
    return int(report.failed)


if __name__ == "__main__":
    sys.exit(main())
