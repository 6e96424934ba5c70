"""Calling a user's function on one of the kit's cases."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _native
from .._arrays import is_torch
from ..errors import InvalidError

# The elements on either side of an input. Floats there are NaN, so a read of them shows.
GUARD = 256
INTEGER_GUARD = 0x7B7B7B7B
ALIASES = {"axis": "dim", "keepdims": "keepdim"}
# How attention can be told which keys to hide.
VISIBILITY = ["visible", "mask", "attn_mask", "causal", "is_causal"]
# These are built in, so Python cannot read their signatures.
TORCH_PARAMETERS = {
    "softmax": ["dim"],
    "log_softmax": ["dim"],
    "scaled_dot_product_attention": ["attn_mask", "is_causal", "scale", "enable_gqa"],
    **{name: ["dim", "keepdim"] for name in ("sum", "mean", "amax", "amin", "argmax")},
}

Arrays = list[NDArray[Any]]


def _is_of_torch(fn: Any) -> bool:
    homes = [getattr(fn, "__module__", None), *(c.__module__ for c in type(fn).__mro__)]
    return any(str(home).partition(".")[0] == "torch" for home in homes)


def _keywords(fn: Any) -> list[str]:
    """The parameters that can be given by name."""
    try:
        parameters = inspect.signature(getattr(fn, "forward", fn)).parameters.values()
    except ValueError:
        name = getattr(fn, "__name__", "")
        return TORCH_PARAMETERS.get(name, []) if _is_of_torch(fn) else []
    kinds = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
    return [own.name for own in parameters if own.kind in kinds]


class Kernel:
    """A user's function, as the native check calls it."""

    def __init__(
        self, fn: Callable[..., Any], op: str, device: Any, dtype: str
    ) -> None:
        if not callable(fn):
            raise TypeError(
                f"the first argument is a function, not {type(fn).__name__}"
            )
        self.fn = fn
        self.op = op
        inner, bound = (
            (fn.func, fn.keywords) if isinstance(fn, functools.partial) else (fn, {})
        )
        self.name: str = getattr(inner, "__name__", type(inner).__name__)
        self.device = "cpu" if device is None and _is_of_torch(inner) else device
        self.dtype = dtype
        if dtype == "bfloat16" and self.device is None:
            raise InvalidError("NumPy has no bfloat16; give a PyTorch `device`")
        self.keywords = [name for name in _keywords(inner) if name not in bound]
        # The op's attributes, each as `name` or `name=default`.
        self.specs = {
            own.partition("=")[0]: own for own in _native.list_ops().get(op, [])
        }
        self.names = {
            name: keyword
            for name in self.specs
            for keyword in (ALIASES.get(name), name)
            if keyword is not None and keyword in self.keywords
        }
        self.attributes = list(self.names)
        # Each way of hiding keys may be a path of its own, so each gets all the cases in its turn.
        self.visibilities = [""]
        self.visibility = ""
        if op == "matmul":
            self.attributes = list(self.specs)
        if op == "attention":
            self.visibilities = [x for x in VISIBILITY if x in self.keywords] or [""]
            self.names.pop("causal", None)
            self.specs.pop("causal")
        # The exception behind each sentence that the native check was given.
        self.errors: dict[str, Exception] = {}

    def untold(self, fixed: Mapping[str, Any]) -> list[str]:
        """What never varies, since the function has no parameter for it."""
        untold = [
            f"{name}={fixed[name]}" if name in fixed else spec
            for name, spec in self.specs.items()
            if name not in self.attributes or name in fixed
        ]
        if self.op == "attention":
            untold += ["every key is visible"] * (not self.visibility)
            untold += ["heads are not grouped"] * ("enable_gqa" not in self.keywords)
        return untold

    def _place(self, array: NDArray[Any], is_operand: bool = True) -> tuple[Any, Any]:
        """A copy on the function's device, and the guarded memory that it lies in."""
        is_float = array.dtype == np.float32 and is_operand
        guard = {"f": np.nan, "i": INTEGER_GUARD, "b": True}[array.dtype.kind]
        memory: Any = np.full(array.size + 2 * GUARD, guard, array.dtype)
        memory[GUARD:-GUARD] = array.ravel()
        if self.device is not None:
            import torch

            dtype = getattr(torch, self.dtype) if is_float else None
            memory = torch.from_numpy(memory).to(self.device, dtype, copy=True)
        elif is_float:
            memory = memory.astype(self.dtype, copy=False)
        return memory[GUARD:-GUARD].reshape(array.shape), memory

    def _attention(self, inputs: Arrays) -> tuple[Arrays, dict[str, Any]]:
        q, k, v, counts = inputs
        kwargs: dict[str, Any] = {}
        group = q.shape[-3] // k.shape[-3] if q.ndim > 2 else 1
        if "enable_gqa" in self.keywords:
            kwargs["enable_gqa"] = group > 1
        elif group > 1:
            k, v = (np.repeat(x, group, axis=-3) for x in (k, v))
        keys = k.shape[-2]
        if self.visibility == "visible":
            kwargs["visible"] = counts
        elif self.visibility in ("mask", "attn_mask"):
            mask = np.arange(keys) < counts[..., None]
            kwargs[self.visibility] = mask[..., None, :, :] if q.ndim > 2 else mask
        elif self.visibility:
            kwargs[self.visibility] = bool(np.any(counts < keys))
        for other in self.visibilities:
            if other:
                kwargs.setdefault(other, False if "causal" in other else None)
        return [q, k, v], kwargs

    def _prepare(
        self, inputs: Arrays, attrs: dict[str, Any]
    ) -> tuple[list[Any], dict[str, Any], list[Any]]:
        kwargs = {
            self.names[name]: x for name, x in attrs.items() if name in self.names
        }
        if self.op == "attention":
            inputs, more = self._attention(inputs)
            kwargs |= more
        args, memories = map(list, zip(*map(self._place, inputs), strict=True))
        for name, value in kwargs.items():
            if isinstance(value, np.ndarray):
                kwargs[name], memory = self._place(value, is_operand=False)
                memories.append(memory)
        for number, flag in enumerate(["transpose_a", "transpose_b"]):
            if self.op == "matmul" and attrs.get(flag) and flag not in self.names:
                args[number] = args[number].swapaxes(-1, -2)
        return args, kwargs, memories

    def arguments(
        self, inputs: Arrays, attrs: dict[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        """What the function is called with."""
        return self._prepare(inputs, attrs)[:2]

    @contextlib.contextmanager
    def _quietly(self) -> Iterator[None]:
        """The cases overflow on purpose, and need no gradients."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(np.errstate(all="ignore"))
            if self.device is not None:
                import torch

                stack.enter_context(torch.no_grad())
            yield

    def __call__(self, inputs: Arrays, attrs: dict[str, Any]) -> tuple[str, Any]:
        with self._quietly():
            args, kwargs, memories = self._prepare(inputs, attrs)
            before = list(map(_bytes, memories))
            try:
                result = self.fn(*args, **kwargs)
                # A GPU reports a kernel's fault when its memory is next read.
                after = list(map(_bytes, memories))
            except NotImplementedError as error:
                return "declined", str(error) or "NotImplementedError"
            except Exception as error:  # noqa: BLE001
                return "running", self._remember(error)
        for number, (old, new) in enumerate(zip(before, after, strict=True)):
            if old != new:
                guard = len(old) // len(memories[number]) * GUARD
                is_inside = old[guard:-guard] != new[guard:-guard]
                return (
                    "running",
                    f"it wrote {'to' if is_inside else 'outside'} input {number}",
                )
        return self._outputs(result)

    def _remember(self, error: Exception) -> str:
        detail = f"it raised {type(error).__name__}: {error}"
        if (
            self.device is None
            and isinstance(error, TypeError | AttributeError)
            and "ndarray" in detail
        ):
            detail += '; it was given NumPy arrays, and for tensors needs device="cpu" or "cuda"'
        # Each keeps its frames, and so its arrays.
        self.errors = dict([*self.errors.items()][-15:]) | {detail: error}
        return detail

    def _outputs(self, result: Any) -> tuple[str, Any]:
        outputs = list(result) if isinstance(result, tuple | list) else [result]
        for number, output in enumerate(outputs):
            if not hasattr(output, "dtype"):
                return "output", f"it gave {type(output).__name__}, and not an array"
            if str(output.dtype).endswith("float64"):
                return "output", f"output {number} is float64, not {self.dtype}"
        return "outputs", [x.detach() if is_torch(x) else x for x in outputs]


def _bytes(memory: Any) -> bytes:
    if is_torch(memory):
        import torch

        memory = memory.view(torch.uint8).numpy(force=True)
    return bytes(memory.tobytes())
