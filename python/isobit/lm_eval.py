"""A model for lm-evaluation-harness, whose results do not depend on the batch or the machine.

Give an `IsobitLM` to `lm_eval.simple_evaluate`, or run the harness's own command as
`python -m isobit.lm_eval --model isobit --model_args pretrained=NAME --tasks ...`.
"""

import collections
import json
import logging
from collections.abc import Sequence
from typing import Any

# The harness registers its own models only if none is registered yet.
import lm_eval.models  # noqa: F401
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from tqdm import tqdm

from ._device import Backend, Device, Path
from ._model import Model
from ._onnx_options import get_device
from .errors import InvalidError, UnsupportedError

logger = logging.getLogger("lm_eval.isobit")
DEFAULT_BATCH_SIZE = 16
# The requests between two updates of the progress bar and the cache, in batches.
BATCHES_AT_A_TIME = 8


def _backend(device: str | None) -> Backend:
    """The harness's command passes `cuda:0` by default, whether or not there is a GPU."""
    if device == "cuda:0" and get_device() != "GPU":
        logger.info("There is no CUDA device, so cpu runs, which gives the same bits.")
        return "cpu"
    name, _, number = (device or "cpu").partition(":")
    return Device(name, device=number) if number else name


class IsobitLM(TemplateLM):  # type: ignore[misc, unused-ignore]
    """`pretrained` is a `Model`, such as a trainer's, or a name to load one by.

    Texts are tokenised, and cut to `max_length`, as the harness's `hf` model does it.
    """

    def __init__(
        self,
        pretrained: Model | Path = "HuggingFaceTB/SmolLM2-135M-Instruct",
        backend: Backend | None = None,
        *,
        max_length: int | None = None,
        max_gen_toks: int = 256,
        activations: Any = "f32",
        peft: Path | None = None,
        add_bos_token: bool | None = None,
        seed: int = 0,
        batch_size: int | str | None = None,
        max_batch_size: int | None = None,
        device: str | None = None,
    ) -> None:
        super().__init__()
        has_device = backend is not None or isinstance(pretrained, Model)
        if has_device and device not in (None, "cuda:0"):
            raise InvalidError("`device` cannot go with a `backend` or a loaded model")
        if not isinstance(pretrained, Model):
            on = backend or _backend(device)
            pretrained = Model(
                pretrained,
                on,
                context=max_length,
                activations=activations,
                lora_adapter=peft,
            )
        elif backend is not None or activations != "f32" or peft is not None:
            raise InvalidError(
                "a loaded model has its backend, activations and adapter already"
            )
        if max_length is not None and max_length > pretrained.context:
            raise InvalidError(
                f"`max_length` is past the context of {pretrained.context}"
            )
        self.model = pretrained
        self.max_length = max_length or pretrained.context
        self.max_gen_toks = max_gen_toks
        self.add_bos_token = add_bos_token
        self.seed = seed
        is_auto = batch_size is None or str(batch_size).startswith("auto")
        self.batch_size = int(
            (max_batch_size if is_auto else batch_size) or DEFAULT_BATCH_SIZE
        )

    @property
    def eot_token_id(self) -> int:
        """The token that ends a text."""
        token = self.model._language.end_token
        if token is None:
            raise UnsupportedError("the model has no end token")
        return token

    @property
    def prefix_token_id(self) -> int:
        """What stands before a text that has no context."""
        token = self.model._language.start_token
        return self.eot_token_id if token is None else token

    @property
    def tokenizer_name(self) -> str:
        """The name under which the harness caches prompts."""
        return self.model.name.replace("/", "__")

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **kwargs: Any
    ) -> list[int]:
        """The ids of a text. One that spells the start token does not get another."""
        plain = self.model.encode(string, add_special_tokens=False)
        if add_special_tokens is None:
            has_start = plain[:1] == [self.model._language.start_token]
            add_special_tokens = not has_start and self.add_bos_token is not False
        return self.model.encode(string) if add_special_tokens else plain

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        """The text that the model's template makes of a chat."""
        # A perplexity task has an empty message, and does not use this text.
        if not any(message["content"] for message in chat_history):
            return ""
        return self.model.render(
            chat_history, continue_final_message=not add_generation_prompt
        )

    def _score(self, context: list[int], continuation: list[int]) -> tuple[float, bool]:
        room = self.max_length + 1 - len(continuation)
        if room < 1:
            raise InvalidError(f"a continuation has over {self.max_length} tokens")
        score = self.model.score(continuation, prompt=context[-room:])
        return score.logprob, score.is_greedy

    def _loglikelihood_tokens(
        self,
        requests: Sequence[tuple[Any, list[int], list[int]]],
        disable_tqdm: bool = False,
        **kwargs: Any,
    ) -> list[tuple[float, bool]]:
        results = {}
        # In this order, each context is read once for all its continuations.
        order = sorted(range(len(requests)), key=lambda number: requests[number][1])
        for number in tqdm(order, disable=disable_tqdm, desc="Scoring"):
            texts, context, continuation = requests[number]
            results[number] = self._score(context, continuation)
            self.cache_hook.add_partial("loglikelihood", texts, results[number])
        return [results[number] for number in range(len(requests))]

    def loglikelihood_rolling(
        self, requests: Sequence[Any], disable_tqdm: bool = False
    ) -> list[float]:
        """The log-probability of each whole text, in the harness's own windows."""
        totals = []
        for request in tqdm(requests, disable=disable_tqdm, desc="Scoring"):
            tokens = self.tok_encode(request.args[0])
            total = 0.0
            for window in get_rolling_token_windows(
                tokens, self.prefix_token_id, self.max_length, 1
            ):
                total += self._score(*make_disjoint_window(window))[0]
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, total)
            totals.append(total)
        return totals

    def _request(
        self, context: str, given: dict[str, Any], repeat: int
    ) -> dict[str, Any]:
        settings = dict(normalize_gen_kwargs(given, self.max_gen_toks))
        max_tokens = settings.pop("max_gen_toks")
        room = self.max_length - max_tokens
        if room < 1:
            raise InvalidError(
                f"{max_tokens} new tokens leave no room in {self.max_length}"
            )
        if not settings.pop("do_sample"):
            settings["temperature"] = 0.0
        if settings.get("num_beams") == 1:
            del settings["num_beams"]
        stop = [text for text in settings.pop("until") if text]
        return {
            "prompt_tokens": self.tok_encode(context)[-room:] or [self.prefix_token_id],
            "max_tokens": max_tokens,
            "stop": stop,
            "temperature": 1.0,
            "seed": self.seed,
            "choice": repeat,
            **settings,
        }

    def generate_until(
        self, requests: Sequence[Any], disable_tqdm: bool = False
    ) -> list[str]:
        """Each request's text. One that is repeated draws anew each time."""
        seen: collections.Counter[str] = collections.Counter()
        own = []
        for request in requests:
            key = json.dumps(request.args, sort_keys=True, default=str)
            own.append(self._request(request.args[0], request.args[1], seen[key]))
            seen[key] += 1
        texts = []
        count = self.batch_size * BATCHES_AT_A_TIME
        with tqdm(total=len(own), disable=disable_tqdm, desc="Generating") as bar:
            for start in range(0, len(own), count):
                part = slice(start, start + count)
                responses = self.model.generate_batch(own[part], batch=self.batch_size)
                for request, response in zip(requests[part], responses, strict=True):
                    self.cache_hook.add_partial(
                        "generate_until", request.args, response.text
                    )
                    texts.append(response.text)
                bar.update(len(responses))
        return texts


register_model("isobit")(IsobitLM)

if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
