"""What a language model gives. Every float holds a float32 exactly, but for totals."""

import json
from dataclasses import dataclass, field
from typing import Any

from . import _native
from ._receipts import Receipt


@dataclass(frozen=True)
class Token:
    """One generated token."""

    id: int
    text: str
    """What it completes: nothing inside a character, or while it may start a stop string."""
    logprob: float
    """Its log-probability under the model, before the temperature and any other setting."""
    top_logprobs: list[tuple[int, float]]
    """The ids and log-probabilities of the likeliest tokens, if they were asked for."""


@dataclass(frozen=True)
class ToolCall:
    """A call that a model made to one of the request's `tools`."""

    name: str
    arguments: str
    """The text of a JSON object."""


@dataclass(frozen=True)
class Response:
    """An answer. Its `str` is its text."""

    text: str
    tokens: list[int] = field(repr=False)
    logprobs: list[float] = field(repr=False)
    """Each token's, under the model, before the temperature and any other setting."""
    hash: str
    """It covers every logit of every step, and is what `isobit generate` prints."""
    stop: str
    """stop_token, stop_string, schema_complete, max_tokens or context_full."""
    tool_calls: list[ToolCall] = field(repr=False)
    """Those that the text holds, in Qwen's or Llama 3's form."""
    prompt_tokens: list[int] = field(repr=False)
    top_logprobs: list[list[tuple[int, float]]] = field(repr=False)
    """For each token, as `Token.top_logprobs`. Empty unless they were asked for."""
    prompt_logprobs: list[float] | None = field(repr=False)
    """For each of the prompt's tokens after the first, if they were asked for."""
    prompt_top_logprobs: list[list[tuple[int, float]]] = field(repr=False)
    id: Any = field(repr=False)
    """The request's own."""
    choice: int | None = field(repr=False)
    """Which of a request's `n` answers this is."""
    activations: str = field(repr=False)
    """The arithmetic of the model's quantised matrices."""
    bounded_kernels: list[str] = field(repr=False)
    """With none, every exact backend gives this response."""
    receipt: Receipt | None = field(repr=False, compare=False)
    """It is there if it was asked for."""

    @classmethod
    def _of(cls, text: str, receipt: _native.Receipt | None) -> "Response":
        found = json.loads(text)

        def likeliest(name: str) -> list[list[tuple[int, float]]]:
            places = found.get(name, [])
            return [[(top["id"], top["logprob"]) for top in place] for place in places]

        return cls(
            text=found["text"],
            tokens=found["tokens"],
            logprobs=found["logprobs"],
            hash=found["hash"],
            stop=found["stop"],
            tool_calls=[ToolCall(**call) for call in found.get("tool_calls", [])],
            activations=found["activations"],
            prompt_tokens=found["prompt_tokens"],
            top_logprobs=likeliest("top_logprobs"),
            prompt_logprobs=found.get("prompt_logprobs"),
            prompt_top_logprobs=likeliest("prompt_top_logprobs"),
            id=found.get("id"),
            choice=found.get("choice"),
            bounded_kernels=found["bounded_kernels"],
            receipt=receipt and Receipt._of(receipt),
        )

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Score:
    """The log-probabilities of a text."""

    tokens: list[int] = field(repr=False)
    """Every token, with those of the prompt."""
    logprobs: list[float] = field(repr=False)
    """One for each of the last tokens: those after the prompt, or all but the first."""
    logprob: float
    """Their sum, taken in order in float64."""
    perplexity: float
    hash: str
    """The hash of `logprobs`, which `isobit score` prints."""
    is_greedy: bool
    """Whether each of those tokens was the likeliest."""
