"""Fine-tuning and reinforcement learning."""

import inspect
import os
import warnings
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, asdict, dataclass, field
from typing import Any, Literal, TypeAlias

import numpy as np

from . import _native, _workers, ops
from ._arrays import read, rows, token_ids
from ._device import Backend, Path, open_device
from ._graph import Graph, Value
from ._model import Model
from ._results import Response
from .errors import InvalidError

PerToken: TypeAlias = float | Iterable[float]


@dataclass(frozen=True)
class _Optimizer:
    lr: float = 1e-4
    _: KW_ONLY
    warmup: int = 0
    """The steps over which the learning rate rises linearly."""
    cosine: int | None = None
    """The step after which the rate has fallen to 0, along half a cosine."""
    clip: float | Literal["auto"] | None = None
    """The limit on the gradients' norm. `auto` is the moving average of earlier norms."""


@dataclass(frozen=True, kw_only=True)
class AdamW(_Optimizer):
    """AdamW, with PyTorch's formula."""

    weight_decay: float = 0.01
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8


@dataclass(frozen=True, kw_only=True)
class SGD(_Optimizer):
    """Gradient descent."""

    weight_decay: float = 0.0
    momentum: float = 0.0


@dataclass(frozen=True)
class ClippedPolicyGradient:
    """The loss of PPO and GRPO. Each sequence has `advantages` and `old_logprobs`.

    With `r = exp(logprob - old_logprob)`, a token's loss is
    `-min(r * A, clamp(r, 1 - low, 1 + high) * A)`. Without `high`, it is `low`.
    """

    low: float = 0.2
    high: float | None = None


@dataclass(frozen=True)
class Lora:
    """A new adapter. Each layer that it targets gains `alpha / rank * B @ A`."""

    rank: int
    _: KW_ONLY
    alpha: float | None = None
    """The default is the rank."""
    targets: str | Iterable[str] = "all-linear"
    """The ends of the layers' names, such as `q_proj`. The default is all but the head."""
    seed: int = 0
    """Of the initial weights."""

    def __post_init__(self) -> None:
        names = (self.targets,) if isinstance(self.targets, str) else self.targets
        object.__setattr__(self, "targets", tuple(names))
        if not isinstance(self.rank, int) or self.rank < 1:
            raise InvalidError(
                f"LoRA's rank is a whole number from 1, not {self.rank!r}"
            )
        if not self.targets:
            raise InvalidError("`targets` names no layer")


def _execution(group: int | None, recompute: bool, share: bool) -> dict[str, Any]:
    has_workers = share and _workers.has_others()
    return {"group": group, "recompute": recompute, "has_workers": has_workers}


Loss: TypeAlias = ClippedPolicyGradient | Callable[..., Value] | None


def _per_token(name: str, values: Any, count: int) -> list[float]:
    """One number for all of `count` tokens, or one for each. They are rounded to float32."""
    if hasattr(values, "tolist"):
        values = values.tolist()
    elif isinstance(values, Iterable):
        values = rows(name, values)
    array, _ = read(values, wants_floats=True)
    if array.shape not in ((), (count,)):
        raise InvalidError(
            f"`{name}` must be one number or {count}, one for each token that is predicted, "
            f"not of shape {array.shape}"
        )
    return list(map(float, np.broadcast_to(array, count)))


class Sequence:
    """Tokens to train on.

    `mask` says which are scored, `weights` multiplies their losses, and any other keyword
    attaches values for the loss to read. Each is one number, or has one for each token after
    the first.
    """

    def __init__(
        self,
        tokens: Iterable[int],
        *,
        mask: bool | Iterable[bool] = True,
        weights: PerToken = 1.0,
        **values: PerToken,
    ) -> None:
        self.tokens = token_ids(tokens)
        count = max(len(self.tokens) - 1, 0)
        flags = _per_token("mask", mask, count)
        if not set(flags) <= {0, 1}:
            raise InvalidError(
                "`mask` holds only true and false; use `weights` to scale"
            )
        self.mask = list(map(bool, flags))
        self.weights = _per_token("weights", weights, count)
        self.values = {name: _per_token(name, x, count) for name, x in values.items()}

    @classmethod
    def completion(
        cls,
        prompt: Iterable[int],
        completion: Iterable[int],
        *,
        mask: bool | Iterable[bool] = True,
        weights: PerToken = 1.0,
        **values: PerToken,
    ) -> "Sequence":
        """A prompt that is only read, and a completion that is scored.

        Here each keyword is one number, or has one for each token of the completion.
        """
        first, rest = token_ids(prompt), token_ids(completion)
        if not first:
            raise InvalidError(
                "the prompt is empty, so nothing predicts the first token"
            )
        given = {"mask": mask, "weights": weights, **values}
        padded: dict[str, Any] = {
            name: [0.0] * (len(first) - 1) + _per_token(name, x, len(rest))
            for name, x in given.items()
        }
        return cls(first + rest, **padded)

    @classmethod
    def of_response(
        cls, response: Response, advantages: PerToken, **others: Any
    ) -> "Sequence":
        """A sampled answer as a `completion`, with its `advantages` and `old_logprobs`."""
        return cls.completion(
            response.prompt_tokens,
            response.tokens,
            advantages=advantages,
            old_logprobs=response.logprobs,
            **others,
        )

    def __repr__(self) -> str:
        return (
            f"<isobit.Sequence of {len(self.tokens)} tokens, {sum(self.mask)} scored>"
        )


@dataclass(frozen=True)
class StepReport:
    """What a step found, before its update."""

    step: int
    """From 1."""
    loss: float
    """The weighted sum of the scored tokens' losses, over their count."""
    rate: float
    gradient_norm: float
    """Before clipping."""
    logprobs: list[list[float]] = field(repr=False)
    """For each sequence, of each token after the first. Sampling gives the same bits."""


def _native_loss(loss: Loss) -> Any:
    if loss is None:
        return None
    if isinstance(loss, ClippedPolicyGradient):
        return loss.low, loss.low if loss.high is None else loss.high
    # A parameter with a default is the function's own business, as under `partial`.
    parameters = inspect.signature(loss).parameters.values()
    names = [own.name for own in parameters if own.default is own.empty]

    def build(native: _native.Graph, nodes: list[_native.Node]) -> _native.Node:
        graph = Graph()
        graph._native = native
        values = [Value(graph, node) for node in nodes]
        # A loss that mixed sequences would depend on how they are grouped, so it sees one at a time.
        rows = []
        for row in range(values[0].shape[0]):
            own = [
                ops.reshape(ops.slice(x, 0, row, row + 1), x.shape[1:]) for x in values
            ]
            found = loss(**dict(zip(names, own, strict=True)))
            shape = values[0].shape[1:2]
            if not isinstance(found, Value) or found.shape != shape:
                raise InvalidError(
                    f"the loss must give a Value of {list(shape)}, one for each token, not {found!r}"
                )
            rows.append(ops.reshape(found, (1, *shape)))
        losses: Value = ops.concat(rows)
        return losses._node

    if not names:
        raise InvalidError("the loss has no parameter, such as `logprobs`")
    return build, names


class Trainer:
    """Trains a float32 copy of a model, with the same bits on every exact backend.

    A step takes up to `batch` sequences, each of which predicts up to `tokens` tokens.
    Up to `group` of them run at once, and `recompute` keeps fewer activations. Both trade
    speed for memory, and change no bit.

    With `lora`, it trains a new adapter, and shares the model's frozen weights. Of a model
    that has an adapter, it trains that adapter.

    Under `torchrun`, the workers share each step, unless `distributed` is false. Each makes its
    own trainer, and gives `step` the same whole batch.

    `loss` is cross-entropy by default. A function of your own builds the loss of each token of
    one sequence, with `isobit.ops`. Its parameters are filled by name: `logprobs`, `tokens`,
    `targets`, `mask` or a value that each sequence has, as `[tokens]`, or `logits`. It is called
    only to build the step. Where a token is not scored, its log-probability and logits are 0.
    """

    model: Model
    """The model with the weights as they are now. It follows every step, with no copy."""

    def __init__(
        self,
        model: Model,
        *,
        batch: int = 4,
        tokens: int = 128,
        optimizer: AdamW | SGD | None = None,
        loss: Loss = None,
        lora: Lora | int | None = None,
        group: int | None = None,
        recompute: bool = False,
        distributed: bool = True,
    ) -> None:
        if not isinstance(model, Model):
            raise TypeError(f"`model` is an isobit.Model, not {type(model).__name__}")
        if not isinstance(optimizer, AdamW | SGD | None):
            raise TypeError("`optimizer` is an isobit.AdamW or an isobit.SGD")
        if isinstance(lora, bool) or not isinstance(lora, Lora | int | None):
            raise TypeError("`lora` is a rank or an isobit.Lora")
        if isinstance(lora, int):
            lora = Lora(lora)
        self._native = _native.Trainer(
            model._language,
            (batch, tokens),
            asdict(optimizer or AdamW()),
            None if lora is None else asdict(lora),
            _execution(group, recompute, distributed),
            _native_loss(loss),
        )
        for setting in self._native.unapplied_settings():
            note = f"the adapter has {setting}, but is trained as plain LoRA without dropout"
            warnings.warn(note, stacklevel=2)
        self.model = Model._of(model.name, model.device, self._native.model())

    @classmethod
    def resume(
        cls,
        checkpoint: Path,
        backend: Backend = "cpu",
        *,
        loss: Loss = None,
        model: Path | None = None,
        group: int | None = None,
        recompute: bool = False,
        distributed: bool = True,
        context: int | None = None,
    ) -> "Trainer":
        """Go on from a checkpoint, or from the last one in a run's folder.

        It has every setting, but for a loss that is a function. Give that again: nothing can
        check that it is the same one. An adapter's checkpoint names its frozen model, and `model`
        says where that is if it has moved.
        """
        device = open_device(backend)
        trainer = cls.__new__(cls)
        trainer._native = _native.Trainer.resume(
            checkpoint,
            device._native,
            context,
            model,
            _execution(group, recompute, distributed),
            _native_loss(loss),
        )
        trainer.model = Model._of(
            os.fspath(checkpoint), device, trainer._native.model()
        )
        return trainer

    def step(self, batch: Iterable[Sequence]) -> StepReport:
        """Train on some sequences. After an `isobit.Error`, nothing has changed."""
        parts = []
        for sequence in batch:
            if not isinstance(sequence, Sequence):
                what = type(sequence).__name__
                raise TypeError(f"a batch holds isobit.Sequence objects, not {what}")
            parts.append(
                (sequence.tokens, sequence.mask, sequence.weights, sequence.values)
            )
        return StepReport(*self._native.step(parts))

    @property
    def losses(self) -> list[float]:
        """The loss of each step so far."""
        return self._native.losses()

    def hash(self) -> str:
        """The hash of the weights and the optimiser's state."""
        return self._native.hash()

    def check_workers(self) -> None:
        """Compare the workers' hashes, and name any that differs. Every worker must call it."""
        self._native.check_workers()

    def save_checkpoint(self, path: Path) -> str:
        """Write a checkpoint, whole or not at all, and give the trainer's hash.

        Only another checkpoint is ever replaced.
        """
        return self._native.save_checkpoint(path)
