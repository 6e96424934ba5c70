"""Rule 11 of docs/contract.md, and the gradients of its ops."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .forward import F32, I32, Array, Axes, argmax, largest, matmul, scatter_add


@dataclass
class Axis:
    size: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    def positions(self, ceil_mode: bool = False) -> Array:
        """What each tap of each window reads, as [taps, windows]."""
        room = self.size + self.before + self.after - self.span
        count = (-(-room // self.stride) if ceil_mode else room // self.stride) + 1
        if ceil_mode and count > 1:
            count -= (count - 1) * self.stride - self.before >= self.size
        taps = np.arange(self.kernel)[:, None] * self.dilation
        return np.asarray(taps + np.arange(count) * self.stride - self.before)


def axes_of(
    x: Array, kernel: Axes, stride: Axes = 1, dilation: Axes = 1, padding: Axes = 0
) -> list[Axis]:
    n = x.ndim - 2
    settings = [np.resize(values, n) for values in (kernel, stride, dilation)]
    ends = np.resize(padding, (2, n))
    return [Axis(*map(int, row)) for row in zip(x.shape[2:], *settings, *ends)]


def grid(tables: Sequence[Array]) -> list[Array]:
    """Each axis's [taps, outputs], broadcast to [..taps, ..outputs]."""
    n = len(tables)
    spread = (
        np.expand_dims(table, [a for a in range(2 * n) if a % n != number])
        for number, table in enumerate(tables)
    )
    return list(np.broadcast_arrays(*spread))


def read(x: Array, tables: Sequence[Array], fill: float = 0) -> Array:
    """From [N, C, ..] to [N, C, taps, ..outputs]."""
    n = len(tables)
    padded = np.pad(x, [(0, 0)] * 2 + [(1, 1)] * n, constant_values=fill)
    places = [np.clip(p, -1, size) + 1 for p, size in zip(grid(tables), x.shape[2:])]
    values = padded[:, :, *places]
    return np.asarray(values.reshape(*x.shape[:2], -1, *values.shape[2 + n :]))


def conv(x: Array, w: Array, groups: int = 1, **window: Axes) -> Array:
    values = read(x, [axis.positions() for axis in axes_of(x, w.shape[2:], **window)])
    sizes = values.shape[3:]
    columns = values.reshape(len(x), groups, -1, math.prod(sizes))
    y = matmul(w.reshape(groups, len(w) // groups, -1), columns)
    return y.reshape(len(x), len(w), *sizes)


def sources(axis: Axis, outputs: int) -> tuple[Array, Array]:
    """The tap and the input of each term of each output, with -1 for a missing tap."""
    q = np.arange(outputs) + axis.before
    if axis.stride == 1:
        t = np.arange(axis.kernel)[::-1, None]
        return t + 0 * q, q - t * axis.dilation
    j = np.arange(-(-axis.span // axis.stride))[::-1, None]
    offset = j * axis.stride + q % axis.stride
    is_tap = (offset % axis.dilation == 0) & (offset < axis.span)
    return np.where(is_tap, offset // axis.dilation, -1), q // axis.stride - j


def conv_transpose(
    x: Array, w: Array, groups: int = 1, sizes: Sequence[int] = (), **window: Axes
) -> Array:
    axes = axes_of(x, w.shape[2:], **window)
    sizes = sizes or [
        (a.size - 1) * a.stride + a.span - a.before - a.after for a in axes
    ]
    taps, inputs = zip(*map(sources, axes, sizes))
    count, filters = math.prod(sizes), w.shape[1]
    values = read(x, inputs).reshape(len(x), groups, -1, count)
    weights = read(w, taps).reshape(groups, len(w) // groups, filters, -1, count)
    weights = weights.transpose(0, 4, 2, 1, 3).reshape(groups, count, filters, -1)
    y = matmul(weights, values.swapaxes(2, 3)[..., None])
    return y[..., 0].swapaxes(2, 3).reshape(len(x), -1, *sizes)


def weight_gradient(x: Array, u: Array, w: Array, groups: int, **window: Axes) -> Array:
    values = read(x, [axis.positions() for axis in axes_of(x, w.shape[2:], **window)])
    count = math.prod(u.shape[2:])
    columns = values.reshape(len(x), groups, -1, count).transpose(1, 0, 3, 2)
    rows = u.swapaxes(0, 1).reshape(groups, -1, len(x) * count)
    return matmul(rows, columns.reshape(groups, len(x) * count, -1)).reshape(w.shape)


def pool_tables(x: Array, ceil_mode: bool = False, **window: Axes) -> list[Array]:
    return [axis.positions(ceil_mode) for axis in axes_of(x, **window)]


def max_pool(x: Array, **settings: Any) -> Array:
    return largest(read(x, pool_tables(x, **settings), -np.inf), 2)


def argmax_pool(x: Array, **settings: Any) -> Array:
    tables = pool_tables(x, **settings)
    best = argmax(read(x, tables, -np.inf), 2)
    flat = np.ravel_multi_index(tuple(grid(tables)), x.shape[2:], mode="clip")
    flat = np.reshape(flat, (1, 1, -1, *best.shape[2:]))
    return np.take_along_axis(flat, best[:, :, None], 2)[:, :, 0].astype(I32)


def counts(
    x: Array, count_include_pad: bool, ceil_mode: bool = False, **window: Axes
) -> Array:
    counted = []
    for axis in axes_of(x, **window):
        before, after = (axis.before, axis.after) if count_include_pad else (0, 0)
        p = axis.positions(ceil_mode)
        counted.append((p >= -before) & (p < axis.size + after))
    taps = np.prod(grid(counted), 0)
    return np.asarray(taps.sum(tuple(range(len(counted)))), F32)


def avg_pool(x: Array, count_include_pad: bool = True, **settings: Any) -> Array:
    values = read(x, pool_tables(x, **settings))
    columns = values.reshape(*values.shape[:3], -1)
    sums = matmul(np.ones((1, values.shape[2]), F32), columns)
    divisors = counts(x, count_include_pad, **settings)
    return np.asarray(sums.reshape(*x.shape[:2], *divisors.shape) / divisors)


def conv_rule(
    u: Array, y: Array, x: Array, w: Array, groups: int = 1, **window: Any
) -> list[Array]:
    dx = conv_transpose(u, w, groups, x.shape[2:], **window)
    return [dx, weight_gradient(x, u, w, groups, **window)]


def conv_transpose_rule(
    u: Array, y: Array, x: Array, w: Array, groups: int = 1, **window: Axes
) -> list[Array]:
    return [conv(u, w, groups, **window), weight_gradient(u, x, w, groups, **window)]


def max_pool_rule(u: Array, y: Array, x: Array, **settings: Any) -> list[Array]:
    ids = argmax_pool(x, **settings)
    dx = np.zeros_like(x)
    for plane in np.ndindex(x.shape[:2]):
        dx[plane].flat[:] = scatter_add(dx[plane].ravel(), ids[plane], u[plane])
    return [dx]


def avg_pool_rule(
    u: Array, y: Array, x: Array, count_include_pad: bool = True, **settings: Any
) -> list[Array]:
    shares = u / counts(x, count_include_pad, **settings)
    settings.pop("ceil_mode", None)
    ones = np.ones((1, 1, *np.resize(settings.pop("kernel"), x.ndim - 2)), F32)
    planes = shares.reshape(-1, 1, *u.shape[2:])
    return [conv_transpose(planes, ones, 1, x.shape[2:], **settings).reshape(x.shape)]


OPS: dict[str, Callable[..., Any]] = {
    op.__name__: op for op in (conv, conv_transpose, max_pool, argmax_pool, avg_pool)
}
RULES: dict[str, Callable[..., Any]] = {
    "conv": conv_rule,
    "conv_transpose": conv_transpose_rule,
    "max_pool": max_pool_rule,
    "avg_pool": avg_pool_rule,
}
