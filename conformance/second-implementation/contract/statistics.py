"""The statistics of docs/contract-training.md that no pinned line differentiates."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .forward import F32, I32, Array, cast, fma, largest, maximum


def histogram(x: Array, limit: Array) -> Array:
    bins = np.minimum(cast(abs(x / limit) * 256, "i32"), 255)
    return np.bincount(bins.ravel(), minlength=256).astype(I32)


def quantile(*tensors: Array, q: float = 0.99) -> Array:
    x = np.concatenate([t.ravel() for t in tensors])
    limit = largest(abs(x))
    c = np.cumsum(histogram(x, limit))
    millionths = math.floor(float(F32(q)) * 10**6 + 0.5)
    rank = max(1, -(-millionths * x.size // 10**6))
    return np.asarray(limit * (F32(1 + np.count_nonzero(c < rank)) / 256))


def moving_average(
    slots: Array, x: Array, reset: Array | bool = False
) -> tuple[Array, Array, Array]:
    slots = np.where(reset, 0, slots)
    mean, v, d, last = slots
    e, c = x - mean, x - last
    v, d = fma(e * e - v, 1 / 16, v), fma(c * c * 0.5 - d, 1 / 16, d)
    gain = maximum(np.where(d < v, 1 - d / v, 0), np.array(1 / 64, F32))
    zero = np.zeros_like(x)
    observed = np.where(last == 0, [x, zero, zero, x], [fma(gain, e, mean), v, d, x])
    usable = (abs(x) > 0) & np.isfinite(x)
    slots = np.where(usable, observed, slots)
    return slots, slots[0], np.where(usable, np.where(last == 0, 1, gain), 0)


OPS: dict[str, Callable[..., Any]] = {
    "histogram": histogram,
    "quantile": quantile,
    "moving_average": moving_average,
}
