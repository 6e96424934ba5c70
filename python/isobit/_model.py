"""Language models and text encoders."""

import json
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, TypeAlias, TypedDict, Unpack

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._arrays import rows, token_ids
from ._device import Backend, Device, Path, open_device
from ._receipts import Receipt, Verdict
from ._results import Response, Score, Token
from .errors import InvalidError, UnsupportedError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Messages: TypeAlias = Sequence[Mapping[str, Any]]
Prompt: TypeAlias = str | Messages | Iterable[int]


class Settings(TypedDict, total=False):
    """How to generate. These are the fields of a line of `isobit generate --prompts`."""

    max_tokens: int
    """The default is 256."""
    temperature: float
    """0 is greedy. The default is 0, or 1 with `top_k`, `top_p`, `min_p`, `n` or `choice`."""
    top_k: int
    top_p: float
    min_p: float
    seed: int
    """The default is 0, so equal calls give equal answers."""
    choice: int
    """Which of a seed's answers to draw."""
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float
    logit_bias: Mapping[int, float]
    stop: str | Sequence[str]
    stop_tokens: Sequence[int]
    ignore_eos: bool
    top_logprobs: int
    prompt_logprobs: bool
    json_schema: Mapping[str, Any]
    """The answer is a value of this JSON Schema."""
    raw: bool
    """Continue a text as it is, without the chat template."""
    tools: Sequence[Mapping[str, Any]]
    chat_template_kwargs: Mapping[str, Any]
    continue_final_message: bool


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"a request cannot hold {type(value).__name__}")


def _prompt_field(prompt: Any) -> dict[str, Any]:
    if isinstance(prompt, str):
        return {"prompt": prompt}
    if isinstance(prompt, Mapping | bytes | set) or not isinstance(prompt, Iterable):
        what = type(prompt).__name__
        raise TypeError(f"a prompt is a text, a list of messages or ids, not {what}")
    items = list(prompt)
    if items and isinstance(items[0], Mapping):
        return {"messages": items}
    if items and isinstance(items[0], str):
        raise TypeError("a list of texts is several prompts; use generate_batch")
    return {"prompt_tokens": token_ids(prompt if hasattr(prompt, "ndim") else items)}


def _request(own: Mapping[str, Any], settings: Mapping[str, Any]) -> str:
    """A request's JSON. Its own fields win over `settings`."""
    for name in settings.keys() - Settings.__optional_keys__:
        hint = "use generate_batch for `n`" if name == "n" else "see isobit.Settings"
        raise TypeError(f"there is no setting {name!r}; {hint}")
    fields = {**settings, **own}
    if isinstance(biases := fields.get("logit_bias"), Mapping):
        keys = [key if isinstance(key, str) else token_ids([key])[0] for key in biases]
        fields["logit_bias"] = dict(zip(keys, biases.values(), strict=True))
    parts = []
    for name, value in fields.items():
        try:
            text = json.dumps(
                value, default=_plain, ensure_ascii=False, allow_nan=False
            )
        except ValueError as error:
            raise InvalidError(f"`{name}`: {error}") from error
        parts.append(f"{json.dumps(name)}:{text}")
    return "{" + ",".join(parts) + "}"


def _response(answer: tuple[str, str | None, _native.Receipt | None]) -> Response:
    text, note, receipt = answer
    if note is not None:
        warnings.warn(note, stacklevel=3)
    response = Response._of(text, receipt)
    if receipt is not None and not response.tokens:
        warnings.warn("the receipt has no tokens, so it will not hold", stacklevel=3)
    return response


class Stream(Iterator[Token]):
    """An answer, whose tokens are computed as they are asked for. It can be left early."""

    def __init__(self, native: _native.Stream) -> None:
        self._native = native
        self._response: Response | None = None

    def __next__(self) -> Token:
        if self._response is None:
            token, answer = self._native.advance()
            if token is not None:
                return Token(*token)
            self._response = answer and _response(answer)
        raise StopIteration

    def finish(self) -> Response:
        """Compute any tokens that are left, and give the whole response."""
        while self._response is None:
            next(self, None)
        return self._response


class Model:
    """A language model or a text encoder, with its weights on a device.

    `name` is a Hugging Face id, with any `:Q4_K_M` or `@revision`, a folder, a GGUF file,
    or a seeded model such as `random:tiny`. The default is SmolLM2-135M-Instruct.
    `context` is the most tokens in a sequence,
    and `cache_mb` the most KV cache for a batch. Neither changes an answer that fits.
    `lora_adapter` is the folder of an adapter, in PEFT's format. Such a folder may also be the
    `name`, and then loads with the model that it names.

    Threads can share a model, and each gets the bits that it gets alone.
    """

    def __init__(
        self,
        name: Path | None = None,
        backend: Backend = "cpu",
        *,
        context: int | None = None,
        activations: Literal["f32", "int8"] = "f32",
        cache_mb: float | None = None,
        lora_adapter: Path | None = None,
    ) -> None:
        if name is None and lora_adapter is not None:
            _native.expect_adapter(lora_adapter)
            name, lora_adapter = lora_adapter, None
        elif name is None:
            name = DEFAULT_MODEL
        self.name = os.fspath(name)
        self.device = open_device(backend)
        self._native: _native.LanguageModel | _native.Encoder
        arguments = (self.name, self.device._native, context, activations)
        if cache_mb is not None and not cache_mb > 0:
            raise InvalidError(f"`cache_mb` must be positive, not {cache_mb}")
        cache_bytes = None if cache_mb is None else int(cache_mb * 2**20)
        try:
            self._native = _native.LanguageModel(*arguments, cache_bytes, lora_adapter)
            return
        except UnsupportedError as error:
            if error.reason != "text_encoder":
                raise
        if cache_mb is not None:
            raise InvalidError("an encoder has no KV cache for `cache_mb` to limit")
        if lora_adapter is not None:
            raise UnsupportedError("an encoder cannot have a `lora_adapter`")
        self._native = _native.Encoder(*arguments)

    @classmethod
    def _of(cls, name: str, device: Device, native: _native.LanguageModel) -> "Model":
        model = cls.__new__(cls)
        model.name = name
        model.device = device
        model._native = native
        return model

    def __repr__(self) -> str:
        return f"<isobit.Model {self.name!r} on {self.device.backend}>"

    @property
    def _language(self) -> _native.LanguageModel:
        if isinstance(self._native, _native.Encoder):
            raise UnsupportedError(
                f"{self.name} is a text encoder, so it can only embed"
            )
        return self._native

    @property
    def context(self) -> int:
        """The most tokens in a sequence."""
        return self._native.context

    @property
    def vocabulary(self) -> int:
        """The number of token ids."""
        return self._language.vocabulary

    @property
    def stop_tokens(self) -> list[int]:
        """The ids that end a generation."""
        return self._language.stop_tokens

    def generate(
        self, prompt: Prompt, *, receipt: bool = False, **settings: Unpack[Settings]
    ) -> Response:
        """Answer a text or a list of messages, or continue token ids.

        A text is what the user says in a chat, unless `raw` is true.
        """
        request = _request(_prompt_field(prompt), settings)
        return _response(self._language.respond([request], 1, receipt)[0])

    def chat(
        self, messages: Messages, *, receipt: bool = False, **settings: Unpack[Settings]
    ) -> Response:
        """Answer messages such as `{"role": "user", "content": "Hello"}`.

        What they share with the last call's is not read again.
        """
        if isinstance(messages, str):
            raise TypeError("chat takes a list of messages; give a text to generate")
        request = _request({"messages": messages}, settings)
        return _response(self._language.respond([request], 1, receipt)[0])

    def stream(
        self, prompt: Prompt, *, receipt: bool = False, **settings: Unpack[Settings]
    ) -> Stream:
        """As `generate`, token by token."""
        request = _request(_prompt_field(prompt), settings)
        return Stream(self._language.stream(request, receipt))

    def generate_batch(
        self,
        prompts: Iterable[Prompt | Mapping[str, Any]],
        *,
        n: int | None = None,
        batch: int = 16,
        receipt: bool = False,
        **settings: Unpack[Settings],
    ) -> list[Response]:
        """Answer many prompts, `batch` at a time, each with the bits that it gets alone.

        A prompt may also be a dict with `prompt`, `messages` or `prompt_tokens`, and any `id`
        and settings of its own. With `n`, each prompt has that many answers in a row.
        """
        if isinstance(prompts, str):
            raise TypeError("generate_batch takes a list of prompts")
        requests = []
        for prompt in rows("prompts", prompts):
            own = prompt if isinstance(prompt, Mapping) else _prompt_field(prompt)
            requests.append(_request(own if n is None else {"n": n, **own}, settings))
        answers = self._language.respond(requests, batch, receipt)
        return list(map(_response, answers))

    def score(
        self,
        text: str | Iterable[int],
        *,
        prompt: str | Iterable[int] | None = None,
        stride: int | None = None,
    ) -> Score:
        """The log-probabilities of a plain text or of ids, after any prompt of the same kind.

        What does not fit the context is read in windows that start `stride` tokens apart.
        The default is half the context, with a warning.
        """
        if prompt is not None and isinstance(prompt, str) != isinstance(text, str):
            raise TypeError(
                "the text and its prompt must both be texts, or both be ids"
            )
        if isinstance(text, str):
            if not text:
                raise InvalidError("the text is empty")
            found, note = self._language.score_text(str(prompt or ""), text, stride)
        else:
            first = [] if prompt is None else token_ids(prompt)
            tokens = first + token_ids(text)
            found, note = self._language.score_tokens(tokens, len(first), stride)
        if note is not None and stride is None:
            warnings.warn(note, stacklevel=2)
        return Score(*found)

    def logits(self, tokens: Iterable[int]) -> NDArray[np.float32]:
        """The logits after each id, as `[tokens, vocabulary]`."""
        return self._language.logits(token_ids(tokens))

    def embed(
        self,
        texts: str | Iterable[str],
        *,
        truncate: bool = False,
        prompt_name: str | None = None,
    ) -> NDArray[np.float32]:
        """An encoder's vector for one text, or `[texts, size]` for several.

        A text past the context is an error unless `truncate` is true. `prompt_name` names one
        of the model's own prompts, such as `query`.
        """
        if not isinstance(self._native, _native.Encoder):
            raise UnsupportedError(
                f"{self.name} is a language model; embed with an encoder, "
                "such as sentence-transformers/all-MiniLM-L6-v2"
            )
        if isinstance(texts, str):
            return self._native.embed([texts], truncate, prompt_name).reshape(-1)
        return self._native.embed(rows("texts", texts), truncate, prompt_name)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """The ids of a plain text. A special token that it spells becomes that token."""
        return self._language.encode(text, add_special_tokens)

    def encode_chat(
        self, messages: Messages, **settings: Unpack[Settings]
    ) -> list[int]:
        """The ids that `chat` would continue."""
        return self._language.prompt(_request({"messages": messages}, settings))[1]

    def render(self, messages: Messages, **settings: Unpack[Settings]) -> str:
        """The text that the chat template makes of messages."""
        return self._language.prompt(_request({"messages": messages}, settings))[0]

    def decode(self, tokens: Iterable[int]) -> str:
        """The text of ids, without special tokens."""
        return self._language.decode(token_ids(tokens))

    def verify(self, receipt: Receipt | Path) -> Verdict:
        """Recompute a receipt with this model. `isobit.verify` finds the model itself."""
        if not isinstance(receipt, Receipt):
            receipt = Receipt.read(receipt)
        return Verdict._of(receipt._native.verify_with(self._language))

    def save(
        self,
        folder: Path,
        *,
        dtype: Literal["f32", "bf16"] = "f32",
        merge: bool = False,
        overwrite: bool = False,
    ) -> None:
        """Write a Hugging Face folder. A model that is there is replaced only with `overwrite`.

        Of a model with an adapter it writes only the adapter, in PEFT's format, or with `merge`
        a whole model that has the adapter added in.
        """
        self._language.save(folder, dtype, merge, overwrite)
