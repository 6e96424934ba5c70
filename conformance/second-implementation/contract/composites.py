"""Ops whose gradients are those of their decomposition.

The order in which these programs create nodes decides the order in which gradients add.
"""

import math
import re
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from . import indexing
from .forward import Axes
from .tape import Value, node, scalar


def call(op: str, *inputs: Value, **attributes: Any) -> Value:
    if op not in COMPOSITES:
        return node(op, *inputs, **attributes)
    # Copies add up an input's gradients inside the op. The last made is visited first.
    copies = [node("copy", x) for x in reversed(inputs)]
    return COMPOSITES[op](*reversed(copies), **attributes)


def mean(x: Value, axis: Axes = -1) -> Value:
    s = node("sum", x, axis=axis)
    return s / scalar(x.data.size // s.data.size)


def layer_norm(x: Value, w: Value, b: Value, eps: float = 1e-5) -> Value:
    centred = x - mean(x).reshape(*x.data.shape[:-1], 1)
    return node("rms_norm", centred, w, eps=eps) + b


def chain(*inputs: Value, program: str) -> Value:
    values = list(inputs)
    for op, operands in re.findall(r"(\w+)\(([\d,]+)\)", program):
        values.append(call(op, *(values[int(i)] for i in operands.split(","))))
    return values[-1]


def with_epilogue(product: str) -> Callable[..., Value]:
    def fused(
        a: Value, b: Value, *more: Value, program: str, **attributes: Any
    ) -> Value:
        return call("chain", node(product, a, b, **attributes), *more, program=program)

    return fused


def masked_attention(
    q: Value, k: Value, v: Value, mask: Value, scale: float | None = None
) -> Value:
    *leading, depth = q.data.shape
    keys = k.data.shape[-2]
    heads = math.prod(k.data.shape[:-2])
    q, k, v = (x.reshape(heads, -1, x.data.shape[-1]) for x in (q, k, v))
    s = node("matmul", q, k, transpose_b=True).reshape(*leading, keys)
    s = s * scalar(1 / math.sqrt(depth) if scale is None else scale) + mask
    m = node("max", s).data[..., None]
    blind = m == -np.inf
    d = s - Value(np.where(blind, 0, m))
    p = node("select", Value(d.data < -32), scalar(0), node("exp", d))
    t = node("sum", p).reshape(*leading, 1)
    mixed = node("matmul", p.reshape(heads, -1, keys), v).reshape(*leading, -1)
    return mixed / node("select", Value(blind), scalar(1), t)


def paged_attention(
    q: Value,
    keys: Value,
    values: Value,
    visible: Value,
    tables: Value,
    **scale: float,
) -> Value:
    rows = len(q.data) // len(tables.data)
    outputs = []
    for number, table in enumerate(tables.data):
        own = slice(number * rows, (number + 1) * rows)
        k, v = (
            pool.data[:, table].reshape(len(pool.data), -1, pool.data.shape[-1])
            for pool in (keys, values)
        )
        operands = (q.data[own].swapaxes(0, 1), k, v, visible.data[own])
        mixed = node("attention", *map(Value, operands), **scale)
        outputs.append(mixed.data.swapaxes(0, 1))
    return Value(np.concatenate(outputs))


def paged_write(pool: Value, rows: Value, slots: Value) -> Value:
    written = pool.data.copy()
    for row, slot in zip(rows.data, slots.data, strict=True):
        written[:, *divmod(slot, written.shape[2])] = row
    return Value(written)


def add_products(t: Value, a: Value, b: Value) -> Value:
    p = node("matmul", a, b, transpose_a=True)
    for s in range(len(p.data)):
        t = t + node("slice", p, start=s, end=s + 1).reshape(*t.data.shape)
    return t


def entropy(p: Value, axis: Axes = -1) -> Value:
    safe = node("select", Value(p.data == 0), scalar(1), p)
    return scalar(0) - node("sum", p * node("log", safe), axis=axis)


def log_prob(x: Value, targets: Value) -> Value:
    n, t = x.data.shape[-1], targets.data
    ids = np.arange(t.size).reshape(t.shape) * n + t % n
    return node("gather", node("log_softmax", x).reshape(-1), Value(ids))


def mse_loss(a: Value, b: Value) -> Value:
    d = (a - b).reshape(-1)
    return mean(d * d)


def total(tensors: Iterable[Value]) -> Value:
    sums = [node("sum", node("sum", x).reshape(1, -1)) for x in tensors]
    return node("sum", node("concat", *sums))


def floor(x: Value) -> Value:
    return node("maximum", x, scalar(1e-8))


def alignment(*pairs: Value) -> Value:
    weights, gradients = pairs[::2], pairs[1::2]
    along = node("abs", total(w * g for w, g in zip(weights, gradients)))
    return along / floor(total(w * w for w in weights))


def column_norms(x: Value) -> Value:
    columns = node("transpose", x.reshape(-1, x.data.shape[-1]))
    return node("sqrt", node("sum", columns * columns))


def l1_rate(*pairs: Value) -> Value:
    weights, gradients = pairs[::2], pairs[1::2]
    n = scalar(sum(w.data.size for w in weights))
    c = node("concat", *map(column_norms, gradients))
    h = call("entropy", c / floor(node("sum", c)))
    step = total(node("abs", g) for g in gradients) / n
    size = floor(total(node("abs", w) for w in weights) / n)
    return step / size * (scalar(1) - h / floor(node("log", scalar(c.data.size))))


COMPOSITES: dict[str, Callable[..., Value]] = {
    "layer_norm": layer_norm,
    "leaky_relu": lambda x, negative_slope=0.01: node(
        "select", node("less", scalar(0), x), x, x * scalar(negative_slope)
    ),
    "chain": chain,
    "matmul_chain": with_epilogue("matmul"),
    "conv_chain": with_epilogue("conv"),
    "masked_attention": masked_attention,
    "paged_attention": paged_attention,
    "paged_write": paged_write,
    **indexing.COMPOSITES,
    "mul_sum": lambda a, b: node("sum", a * b),
    "add_products": add_products,
    "mean": mean,
    "mean_abs": lambda x, axis=-1: mean(node("abs", x), axis),
    "rms": lambda x, axis=-1: node("sqrt", mean(x * x, axis)),
    "entropy": entropy,
    "log_prob": log_prob,
    "cross_entropy": lambda x, t: node("neg", mean(log_prob(x, t).reshape(-1))),
    "mse_loss": mse_loss,
    "alignment": alignment,
    "l1_rate": l1_rate,
}
