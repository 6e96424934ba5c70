"""The table of rule 9 in docs/contract-training.md.

A rule takes `u`, `y`, and the op's inputs and attributes. It returns each input's
gradient before any sum over broadcast axes, or None where no gradient passes.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from . import forward as f
from . import windows
from .forward import F32, Array, Axes, const, fma, matmul
from .powers import ieee_pow

Gradients = Sequence[Array | None]


def kept_sum(x: Array, axis: Axes = -1) -> Array:
    return np.expand_dims(f.total(x, axis), axis)


def either(u: Array, y: Array, a: Array, b: Array) -> Gradients:
    share = np.where((a == y) & (b == y), u * 0.5, u)
    return np.where(a == y, share, 0), np.where(b == y, share, 0)


def extreme(u: Array, y: Array, x: Array, axis: Axes = -1) -> Gradients:
    hit = x == np.expand_dims(y, axis)
    return [np.where(hit, np.expand_dims(u, axis) / kept_sum(hit.astype(F32), axis), 0)]


def silu(u: Array, y: Array, x: Array) -> Gradients:
    s = f.sigmoid(x)
    return [u * (s * fma(x, 1 - s, 1))]


def gelu(u: Array, y: Array, x: Array, approximate: str = "none") -> Gradients:
    if approximate == "tanh":
        x = np.clip(x, -16, 16)
        s = x * x * const(0x3D372713)
        t = f.tanh(fma(s, x, x) * const(0x3F4C422A))
        slope = fma(s, 3, 1) * const(0x3F4C422A) * fma(-t, t, 1)
        return [u * (fma(x, slope, t + 1) * 0.5)]
    density = f.exp(x * x * -0.5) * const(0x3ECC422A)
    return [u * fma(x, density, (f.erf(x * const(0x3F3504F3)) + 1) * 0.5)]


def rms_norm(u: Array, y: Array, x: Array, w: Array, eps: float = 1e-5) -> Gradients:
    r = np.sqrt(f.mean(x * x) + F32(eps))
    z, h = x / r, u * w
    return (h - z * f.mean(h * z)) / r, u * z


def product(
    u: Array,
    y: Array,
    a: Array,
    b: Array,
    transpose_a: bool = False,
    transpose_b: bool = False,
) -> Gradients:
    a = a.swapaxes(-1, -2) if transpose_a else a
    da = matmul(u, b, transpose_b=not transpose_b)
    # Batches that share one matrix become rows.
    if b.ndim == 2 and not transpose_a:
        a, u = a.reshape(-1, a.shape[-1]), u.reshape(-1, u.shape[-1])
    db = matmul(a, u, transpose_a=True)
    return (
        da.swapaxes(-1, -2) if transpose_a else da,
        db.swapaxes(-1, -2) if transpose_b else db,
    )


def attention(
    u: Array,
    y: Array,
    q: Array,
    k: Array,
    v: Array,
    counts: Array | None = None,
    scale: float | None = None,
    causal: bool = False,
) -> Gradients:
    *batch, heads, queries, depth = q.shape
    kv_heads, keys = k.shape[-3:-1]
    group = heads // kv_heads
    if counts is None:
        counts = keys - queries + np.arange(queries) + 1 if causal else np.array(keys)
    counts = np.broadcast_to(counts, (*batch, queries)).repeat(group, -1)
    seen = np.arange(keys) < counts[..., None, :, None]
    factor = F32(1 / math.sqrt(depth) if scale is None else scale)

    def by_query(x: Array) -> Array:
        x = x.reshape(*batch, kv_heads, group, queries, -1).swapaxes(-2, -3)
        return x.reshape(*batch, kv_heads, queries * group, -1)

    q_rows, u_rows = by_query(q), by_query(u)
    s = np.where(seen, matmul(q_rows, k, transpose_b=True) * factor, -np.inf)
    e = f.cut_exp(s - f.largest(s)[..., None])
    p = np.where(seen, e / kept_sum(e), 0)
    d = np.where(seen, matmul(u_rows, v, transpose_b=True), 0)
    ds = np.where(seen, p * (d - kept_sum(d * p)) * factor, 0)
    dq = matmul(ds, np.where(np.expand_dims(seen.any(-2), -1), k, 0))
    dq = dq.reshape(*batch, kv_heads, queries, group, depth).swapaxes(-2, -3)
    dk = matmul(ds, q_rows, transpose_a=True)
    return dq.reshape(q.shape), dk, matmul(p, u_rows, transpose_a=True)


def rope(u: Array, y: Array, x: Array, cos: Array, sin: Array) -> Gradients:
    (x0, x1), (u0, u1) = np.split(x, 2, -1), np.split(u, 2, -1)
    return f.rope(u, cos, -sin), u0 * x0 + u1 * x1, u1 * x0 - u0 * x1


def power(u: Array, y: Array, a: Array, b: Array) -> Gradients:
    da = u * np.where(b == 0, 0, b * ieee_pow(a, b - 1))
    return da, u * np.where(a == 0, 0, y * f.log(a))


def top_k(u: Array, y: Array, x: Array, k: int) -> Gradients:
    out = np.zeros_like(x)
    np.put_along_axis(out, f.top_k(x, k)[1], 0 + u, -1)
    return [out]


def moved_back(op: str) -> Callable[..., Gradients]:
    """Run the op on the elements' numbers, to learn where each one went."""

    def rule(u: Array, y: Array, *inputs: Array, **attributes: Any) -> Gradients:
        edges = np.cumsum([0, *(x.size for x in inputs)])
        numbers = [
            start + np.arange(x.size).reshape(x.shape) if x.dtype == F32 else x
            for start, x in zip(edges, inputs)
        ]
        flat = np.zeros(edges[-1], F32)
        flat[f.OPS[op](*numbers, **attributes)] = u
        return [g.reshape(x.shape) for g, x in zip(np.split(flat, edges[1:]), inputs)]

    return rule


RULES: dict[str, Callable[..., Gradients]] = {
    "add": lambda u, y, a, b: [u, u],
    "sub": lambda u, y, a, b: [u, -u],
    "mul": lambda u, y, a, b: [u * b, u * a],
    "fma": lambda u, y, a, b, c: [u * b, u * a, u],
    "div": lambda u, y, a, b: [u / b, -(u / b * y)],
    "sqrt": lambda u, y, x: [u / (y + y)],
    "neg": lambda u, y, x: [-u],
    "abs": lambda u, y, x: [np.where(x == 0, 0, np.where(x < 0, -u, u))],
    "maximum": either,
    "minimum": either,
    "select": lambda u, y, a, b, c: [None, np.where(a, u, 0), np.where(a, 0, u)],
    "cast": lambda u, y, x, dtype: [u],
    "copy": lambda u, y, x: [u],
    "broadcast_to": lambda u, y, x, shape: [u],
    "stop_gradient": lambda u, y, x: [None],
    "exp": lambda u, y, x: [u * y],
    "log": lambda u, y, x: [u / x],
    "tanh": lambda u, y, x: [u * fma(-y, y, 1)],
    "erf": lambda u, y, x: [u * (f.exp(-(x * x)) * const(0x3F906EBB))],
    "sin": lambda u, y, x: [u * f.OPS["cos"](x)],
    "cos": lambda u, y, x: [-(u * f.OPS["sin"](x))],
    "atan": lambda u, y, x: [u / fma(x, x, 1)],
    "pow": power,
    "round": lambda u, y, x, mode="nearest": [None],
    "sigmoid": lambda u, y, x: [u * (y * (1 - y))],
    "silu": silu,
    "relu": lambda u, y, x: [np.where(x <= 0, 0, u)],
    "gelu": gelu,
    "sum": lambda u, y, x, axis=-1: [np.broadcast_to(np.expand_dims(u, axis), x.shape)],
    "max": extreme,
    "min": extreme,
    "softmax": lambda u, y, x, axis=-1: [y * (u - kept_sum(u * y, axis))],
    "log_softmax": lambda u, y, x, axis=-1: [u - f.cut_exp(y) * kept_sum(u, axis)],
    "rms_norm": rms_norm,
    "matmul": product,
    "attention": attention,
    "rope": rope,
    "gather": lambda u, y, x, ids: [f.scatter_add(np.zeros_like(x), ids, u)],
    "top_k": top_k,
    "scatter_add": lambda u, y, table, ids, parts: [u, None, u[ids]],
    **windows.RULES,
    **{
        op: moved_back(op)
        for op in ("reshape", "transpose", "slice", "concat", "write")
    },
}
