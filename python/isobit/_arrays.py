"""Reading arrays, tensors and lists, and giving results back in kind."""

import operator
import sys
from collections.abc import Iterable, Mapping
from collections.abc import Set as AbstractSet
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .errors import InvalidError

MAX_ELEMENTS = 2**31 - 1
DTYPES = {
    "float32": "f32",
    "float16": "f16",
    "bfloat16": "bf16",
    "int32": "i32",
    "bool": "bool",
}


def is_torch(value: object) -> bool:
    """Whether this is a PyTorch tensor. PyTorch is never imported to find out."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_literal(value: object) -> bool:
    """Whether this is a Python number or a list, which has no width of its own."""
    return isinstance(value, int | float | list | tuple)


def dtype_name(dtype: Any) -> str:
    """The name of a NumPy or PyTorch type, or of one given by name, if isobit has it."""
    name = str(dtype).removeprefix("torch.")
    if not isinstance(dtype, str) and name == str(dtype):
        name = np.dtype(dtype).name
    for long, short in DTYPES.items():
        if name in (long, short):
            return long
    raise InvalidError(f"the type {name} is not one of {', '.join(DTYPES)}")


def _from_torch(tensor: Any) -> tuple[NDArray[Any], bool]:
    torch = sys.modules["torch"]
    if tensor.requires_grad and torch.is_grad_enabled():
        raise InvalidError(
            "the tensor requires a gradient, and isobit's results pass none back; "
            "use .detach() or torch.no_grad()"
        )
    _check_size(tensor.numel())
    is_bf16 = tensor.dtype == torch.bfloat16
    return (tensor.float() if is_bf16 else tensor).numpy(force=True), is_bf16


def _check_size(elements: int) -> None:
    if elements > MAX_ELEMENTS:
        raise InvalidError(f"{elements} elements are over the limit of {MAX_ELEMENTS}")


def _to_float32(array: NDArray[Any], may_round: bool) -> NDArray[Any]:
    with np.errstate(over="ignore", under="ignore"):
        narrow = array.astype(np.float32)
    if np.any(np.isinf(narrow) & np.isfinite(array)):
        raise InvalidError("a value is too large for float32")
    if not may_round and not np.array_equal(narrow, array, equal_nan=True):
        raise InvalidError(
            f"the array is {array.dtype.name}, with values that float32 does not hold; "
            "round it first, as .astype('float32') does"
        )
    return narrow


def read(value: Any, wants_floats: bool = False) -> tuple[NDArray[Any], str]:
    """An array with the same values, and the name of its type in isobit.

    bfloat16 comes as float32, and integers may come as int64.
    """
    is_bf16 = False
    if is_torch(value):
        array, is_bf16 = _from_torch(value)
    elif isinstance(value, np.ma.MaskedArray):
        raise TypeError(
            "a masked array has no values where it is masked; fill it first"
        )
    elif not isinstance(value, np.ndarray) and hasattr(value, "__dlpack__"):
        try:
            array = np.from_dlpack(value)
        except (BufferError, RuntimeError, TypeError, ValueError):
            # DLPack's reader in NumPy has no bfloat16, and no memory but the host's.
            if not hasattr(value, "__array__"):
                raise
            array = np.asarray(value)
    else:
        array = np.asarray(value)
    _check_size(array.size)

    dtype = array.dtype
    if is_bf16 or dtype.name == "bfloat16":
        return array.astype(np.float32, copy=False), "bfloat16"
    if is_literal(value) and (dtype.kind == "f" or wants_floats and dtype.kind in "iu"):
        return _to_float32(array, may_round=True), "float32"
    if dtype.name in DTYPES:
        return array.astype(dtype.name, copy=False), dtype.name
    if dtype.kind == "f":
        return _to_float32(array, may_round=False), "float32"
    if dtype.kind in "iu":
        if dtype.name == "uint64" and np.any(array > MAX_ELEMENTS):
            raise InvalidError(f"the integer {array.max()} does not fit in 32 bits")
        return array.astype(np.int64, copy=False), "int32"
    what = f"an array of {dtype}" if array is value else type(value).__name__
    raise TypeError(f"expected an array of floats, integers or bools, not {what}")


class Operand:
    """An array that has been read."""

    def __init__(self, value: Any, wants_floats: bool = False) -> None:
        self.array, self.dtype = read(value, wants_floats)


def flatten(value: Any, wants_floats: bool) -> tuple[Any, tuple[int, ...], bool]:
    """For the native module: the elements in order, the shape, and whether it is bfloat16."""
    operand = value if isinstance(value, Operand) else Operand(value, wants_floats)
    flat = np.require(operand.array.ravel(), requirements=["C", "A"])
    return flat, operand.array.shape, operand.dtype == "bfloat16"


def in_kind(array: NDArray[Any], dtype: str, inputs: Iterable[Any]) -> Any:
    """A result as a tensor on the device of the first input that is one, or else as it is."""
    for given in inputs:
        if is_torch(given):
            tensor = sys.modules["torch"].from_numpy(array).to(given.device)
            return tensor.bfloat16() if dtype == "bfloat16" else tensor
    return array


def rows(name: str, given: Iterable[Any]) -> list[Any]:
    """The items of `given`, unless iterating it gives keys, column names or no fixed order."""
    is_table = hasattr(given, "columns") or hasattr(given, "column_names")
    if isinstance(given, Mapping | AbstractSet) or is_table:
        what = type(given).__name__
        raise TypeError(
            f"`{name}` is a list, not {what}; give one column, or its values"
        )
    return list(given)


def token_ids(tokens: Iterable[Any]) -> list[int]:
    """The ids in a list, an array or a tensor of one axis."""
    if isinstance(tokens, str | bytes | set | frozenset | dict):
        raise TypeError(f"expected token ids, not {type(tokens).__name__}")
    if getattr(tokens, "ndim", 1) != 1:
        raise InvalidError("token ids must have one axis")
    ids = [operator.index(token) for token in tokens]
    for token in ids:
        if not 0 <= token <= MAX_ELEMENTS:
            error = InvalidError(f"token id {token} is out of range")
            error.reason = "index_out_of_range"
            raise error
    return ids
