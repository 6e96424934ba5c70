"""Check prompt ids, training ids and masks against transformers, on seeded chats with tools.

Each template runs on a byte-level and a SentencePiece tokenizer. For training it runs
with its `generation` blocks and without them, and both must give the mask that
transformers gets from the blocks. Needs transformers, jinja2 and sentencepiece.
"""

import argparse
import json
import random
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import sentencepiece
import transformers
from huggingface_hub import hf_hub_download

ROOT = Path(__file__).resolve().parent.parent
CHATS = 150
UNSCORED = -100
SPECIAL = ["<|im_start|>", "<|im_end|>", "[USER]", "[/USER]"]
ADDED = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
WORDS = [
    *["the", "weather", "Paris", "naïve", "語", "🙂", "12345", "a<b", "x>y", "[1]"],
    *["it's", '"q"', "&", "\\", "\t", "\n", "\n\n", " ", "  ", ".", "{{ 1 }}"],
]
# Special tokens that no template here writes. In a message they must give the tokens
# that transformers gives when it does not know them.
SPARE = ["<|spare|>", "[END]"]
WORDS += [*SPARE, "<|spa", "re|>", "<tool_call>"]

TEMPLATES = {
    "turns": r"""
{%- if tools %}
    {{- '<|im_start|>system\nToday is ' + strftime_now('%d %b %Y') + '. Tools:' }}
    {%- for tool in tools %}{{ '\n' + tool | tojson }}{% endfor %}
    {{- '<|im_end|>\n' }}
{%- endif %}
{%- for message in messages %}
    {{- '<|im_start|>' + message.role }}
    {%- if message.name is defined %} {{ message.name }}{% endif %}
    {{- '\n' }}
    {%- set text %}
        {%- if message.content is string %}{{ message.content }}
        {%- else %}{{ message.content | map(attribute='text') | join('|') }}{% endif %}
    {%- endset %}
    {%- if message.role == 'assistant' %}
        {%- generation %}
            {%- if message.reasoning_content %}
                {{- '<think>' + message.reasoning_content + '</think>' }}
            {%- endif %}
            {{- text }}
            {%- for call in message.tool_calls %}
                {{- '<tool_call>' + call.function | tojson + '</tool_call>' }}
            {%- endfor %}
            {{- '<|im_end|>\n' }}
        {%- endgeneration %}
    {%- else %}
        {{- text }}{{ message.tool_call_id | default('') }}<|im_end|>{{ '\n' }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}
""",
    "brackets": r"""
{{- bos_token }}
{%- if tools is iterable %}{{ tools | tojson(indent=2, ensure_ascii=true) }}{% endif %}
{%- if style is defined %}{{ style }}{% endif %}
{%- for message in messages %}
    {%- set parts = message.content if message.content is not string else [message] %}
    {%- set ns = namespace(text='') %}
    {%- for part in parts %}
        {%- set ns.text = ns.text ~ part.get('text', part.content) | trim %}
    {%- endfor %}
    {%- if message.role == 'assistant' %}
        {%- generation %}
            {{- ' ' + message.get('thinking', '') + ns.text }}
            {%- for call in message.get('tool_calls', []) %}
                {{- call.function.name }}(
                {%- for key, value in call.function.arguments | items %}
                    {{- key ~ '=' ~ value }}{{ ', ' if not loop.last }}
                {%- endfor %})
            {%- endfor %}
            {{- eos_token }}
        {%- endgeneration %}
    {%- else %}
        {{- '[USER] ' + ns.text + ' [/USER]:' }}
    {%- endif %}
{%- endfor %}
""",
}


def byte_level(_: Path) -> Any:
    # Under SmolLM2's own class name, transformers would drop its rule for digits.
    file = hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_file=file, bos_token="<|endoftext|>", eos_token="<|im_end|>"
    )


def sentence_piece(scratch: Path) -> Any:
    sentencepiece.SentencePieceTrainer.train(
        input=ROOT / "LICENSE-APACHE",
        model_prefix=scratch / "tokenizer",
        model_type="bpe",
        vocab_size=800,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    return transformers.LlamaTokenizer.from_pretrained(scratch, legacy=False)


def write_model(folder: Path, tokenizer: Any) -> None:
    """A model that is only large enough to load."""
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 4, "intermediate_size": 4, "vocab_size": len(tokenizer)}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 1}
    config = {"model_type": "llama", "tie_word_embeddings": True, **sizes, **counts}
    config["max_position_embeddings"] = 8192
    (folder / "config.json").write_text(json.dumps(config))
    shapes: dict[str, tuple[int, ...]] = {"embed_tokens": (len(tokenizer), 4)}
    shapes["norm"] = (4,)
    for name in ["input_layernorm", "post_attention_layernorm"]:
        shapes[f"layers.0.{name}"] = (4,)
    for name in [*(f"self_attn.{x}" for x in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"]:
        shapes[f"layers.0.{name}_proj"] = (4, 4)
    tensors = {f"model.{k}.weight": np.ones(v, np.float32) for k, v in shapes.items()}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")


class Chats:
    def __init__(self, seed: int, words: list[str]) -> None:
        self.random = random.Random(seed)
        self.words = words

    def chance(self, share: float) -> bool:
        return self.random.random() < share

    def text(self) -> str:
        words = self.random.choices(self.words, k=self.random.randint(1, 6))
        return self.random.choice(["", " "]).join(words)

    def content(self) -> Any:
        if self.chance(0.8):
            return self.text()
        return [{"type": "text", "text": self.text()} for _ in range(2)]

    def value(self) -> Any:
        numbers = [7, -0.5, 3.0, 1e-7, 1e22, 10**40]
        nested = [[1, self.text()], {"z": None, "a": [True]}, [], {}]
        return self.random.choice([self.text(), None, False, *numbers, *nested])

    def tool(self) -> dict[str, Any]:
        town = {"type": "string", "description": self.text(), "default": self.value()}
        parameters = {"type": "object", "properties": {"town": town}}
        function = {"name": "f", "description": self.text(), "parameters": parameters}
        return {"type": "function", "function": function}

    def call(self) -> dict[str, Any]:
        function = {"name": "f", "arguments": {"z": self.value(), "a": self.value()}}
        return {"id": "abcdefghi", "type": "function", "function": function}

    def exchange(self) -> Iterator[dict[str, Any]]:
        yield {"role": "user", "content": self.content()}
        if self.chance(0.4):
            calls = [self.call() for _ in range(self.random.randint(1, 2))]
            content = self.random.choice([None, "", self.text()])
            yield {"role": "assistant", "content": content, "tool_calls": calls}
            ids = {"tool_call_id": "abcdefghi", "name": "f"}
            yield {"role": "tool", "content": self.text(), **ids}
        reasoning = {"reasoning_content": self.text()} if self.chance(0.3) else {}
        yield {"role": "assistant", "content": self.content(), **reasoning}

    def chat(self) -> dict[str, Any]:
        messages = [{"role": "system", "content": self.text()}] * self.chance(0.3)
        for _ in range(self.random.choice([1, 1, 2, 6])):
            messages += self.exchange()
        tools = {"tools": [self.tool(), self.tool()]} if self.chance(0.6) else {}
        return {"messages": messages, **tools}


def apply(tokenizer: Any, chat: dict[str, Any], **options: Any) -> Any:
    return tokenizer.apply_chat_template(
        chat["messages"],
        tools=chat.get("tools"),
        **chat.get("chat_template_kwargs", {}),
        **options,
    )


def answers(command: list[object], records: list[Any], file: Path) -> list[Any]:
    file.write_text("".join(json.dumps(record) + "\n" for record in records))
    output = subprocess.check_output([*map(str, command), file], encoding="utf-8")
    return [json.loads(line) for line in output.splitlines()]


def labelled(ids: list[int], mask: list[Any]) -> dict[str, list[int]]:
    labels = [id if scored else UNSCORED for id, scored in zip(ids, mask, strict=True)]
    return {"input_ids": ids, "labels": [UNSCORED, *labels[1:]]}


def agree(name: str, inputs: list[Any], found: list[Any], wanted: list[Any]) -> bool:
    rows = zip(inputs, found, wanted, strict=True)
    wrong = [row for row in rows if row[1] != row[2]]
    right = len(inputs) - len(wrong)
    print(f"{'FAIL' if wrong else 'ok  '} {name}: {right} of {len(inputs)} agree")
    for given, ours, theirs in wrong[:1]:
        print(f"  input: {given}\n  isobit: {ours}\n  transformers: {theirs}")
    return not wrong


def check(args: argparse.Namespace, make: Callable[[Path], Any], work: Path) -> bool:
    tokenizer = make(work)
    tokenizer.add_tokens(SPECIAL, special_tokens=True)
    tokenizer.add_tokens(ADDED)
    folder, file = work / "model", work / "data.jsonl"
    write_model(folder, tokenizer)
    reference = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(SPARE, special_tokens=True)
    write_model(folder, tokenizer)
    # Plain text may spell any special token.
    plain, tokenizer = transformers.AutoTokenizer.from_pretrained(folder), reference
    generate = [args.isobit, "generate", "--model", folder, "--no-energy"]
    generate += ["--max-tokens", 0, "--prompts"]
    results = []
    for name, template in TEMPLATES.items():
        label = f"{make.__name__}, {name}"
        (folder / "chat_template.jinja").write_text(template)
        tokenizer.chat_template = template.replace(
            "strftime_now('%d %b %Y')", "'26 Jul 2024'"
        )

        seeded = Chats(args.seed, WORDS)
        prompts = [seeded.chat() for _ in range(CHATS)]
        for chat in prompts:
            chat["messages"].pop()
            if "style" in template:
                chat["chat_template_kwargs"] = {"style": seeded.value()}
        options = {"add_generation_prompt": True}
        wanted = [apply(tokenizer, chat, **options)["input_ids"] for chat in prompts]
        found = [line["prompt_tokens"] for line in answers(generate, prompts, file)]
        results.append(agree(f"{label}, prompts", prompts, found, wanted))

        seeded = Chats(args.seed + 1, WORDS)
        chats = [seeded.chat() for _ in range(CHATS)]
        rows = [apply(tokenizer, x, return_assistant_tokens_mask=True) for x in chats]
        wanted = [labelled(row["input_ids"], row["assistant_masks"]) for row in rows]
        unmarked = re.sub(r"\{%- (end)?generation %\}", "{#- #}", template)
        for how, text in {"blocks": template, "no blocks": unmarked}.items():
            (folder / "chat_template.jinja").write_text(text)
            found = answers([args.show_data, folder], chats, file)
            results.append(agree(f"{label}, training, {how}", chats, found, wanted))

    seeded = Chats(args.seed + 2, WORDS)
    pairs = [
        {"prompt": seeded.text(), "completion": seeded.text()} for _ in range(CHATS)
    ]
    wanted = []
    for pair in pairs:
        row = plain(pair["prompt"] + pair["completion"], return_offsets_mapping=True)
        mask = [end > len(pair["prompt"]) for _, end in row["offset_mapping"]]
        ids = [*row["input_ids"], tokenizer.eos_token_id]
        wanted.append(labelled(ids, [*mask, True]))
    found = answers([args.show_data, folder], pairs, file)
    results.append(agree(f"{make.__name__}, completions", pairs, found, wanted))

    text = "".join(seeded.text() for _ in range(40_000))
    (work / "long.txt").write_text(text, encoding="utf-8")
    output = subprocess.check_output([args.show_data, folder, work / "long.txt"])
    windows = [json.loads(line)["input_ids"] for line in output.splitlines()]
    ids = windows[0][:1] + [id for window in windows for id in window[1:]]
    same = [ids == plain(text)["input_ids"]]
    results.append(agree(f"{make.__name__}, long text", ["long.txt"], same, [True]))
    return all(results)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("isobit", help="the binary to check")
    parser.add_argument("show_data", help="the example of that name")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    results = []
    for make in [byte_level, sentence_piece]:
        with tempfile.TemporaryDirectory() as work:
            results.append(check(args, make, Path(work)))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
