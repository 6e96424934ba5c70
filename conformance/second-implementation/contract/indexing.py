"""The ops of rule 8 that index along any axis, as programs on the tape."""

from collections.abc import Callable

import numpy as np

from .forward import I32, Array
from .tape import Value, node, scalar


def numbers(x: Value) -> Array:
    return np.arange(x.data.size, dtype=I32).reshape(x.data.shape)


def pick(x: Value, places: Array) -> Value:
    return node("gather", x.reshape(-1), Value(places))


def take(x: Value, ids: Value, axis: int = 0) -> Value:
    return pick(x, np.take(numbers(x), ids.data, axis))


def take_along_axis(x: Value, ids: Value, axis: int = -1) -> Value:
    return pick(x, np.take_along_axis(numbers(x), ids.data, axis))


def scatter(x: Value, ids: Value, source: Value, axis: int = 0) -> Value:
    shape = list(x.data.shape)
    size, shape[axis] = shape[axis], ids.data.size
    chosen = np.arange(size, dtype=I32)
    for number, i in enumerate(ids.data.flat):
        chosen[i] = size + number
    both = node("concat", x, source.reshape(*shape), axis=axis)
    return take(both, Value(chosen), axis)


def pad(
    x: Value, *value: Value, padding: tuple[int, ...], mode: str = "constant"
) -> Value:
    fill = value[0].reshape() if value else Value(np.zeros((), x.data.dtype))
    n = len(padding) // 2
    for axis, before, after in zip(range(-n, 0), padding[:n], padding[n:]):
        shape = list(x.data.shape)
        end = shape[axis] + min(after, 0)
        x = node("slice", x, axis=axis, start=max(-before, 0), end=end)
        widths = max(before, 0), max(after, 0)
        if mode == "constant":
            ends = []
            for shape[axis] in widths:
                ends.append(
                    [node("broadcast_to", fill, shape=tuple(shape))][: shape[axis]]
                )
            x = node("concat", *ends[0], x, *ends[1], axis=axis)
        elif any(widths):
            own = np.arange(x.data.shape[axis], dtype=I32)
            x = take(x, Value(np.pad(own, widths, mode)), axis)  # type: ignore[call-overload]
    return x


def resample(x: Value, ids: Value, weights: Value, axis: int = -1) -> Value:
    outputs, taps = ids.data.shape
    shape = [1] * x.data.ndim
    shape[axis] = outputs
    t = scalar(0)
    for start in range(0, taps, 128):
        c = scalar(0)
        for k in range(start, min(start + 128, taps)):
            weight = node("slice", weights, axis=1, start=k, end=k + 1).reshape(*shape)
            c = node("fma", weight, take(x, Value(ids.data[:, k]), axis), c)
        t = t + c
    return t


COMPOSITES: dict[str, Callable[..., Value]] = {
    "take": take,
    "take_along_axis": take_along_axis,
    "scatter": scatter,
    "pad": pad,
    "resample": resample,
}
