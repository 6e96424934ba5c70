"""Exact arithmetic: the same bits on every machine. docs/ops.md has the shape rules.

Each function takes NumPy arrays, PyTorch tensors, other DLPack tensors, or Python's
numbers and lists. It gives a tensor if it was given one, and otherwise an array. Given
a `Value`, it adds a node to that value's graph instead. `apply` reaches any other op,
and any other backend.

Without `axis`, a reduction takes the last axis. With `axis=None` it takes them all.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from ._arrays import is_literal
from ._graph import apply as apply  # noqa: PLC0414

Array: TypeAlias = Any
"""An array, a tensor, a number, a list, or a graph's `Value`."""
Axes: TypeAlias = int | Sequence[int]


def _ids(indices: Array) -> Array:
    """Python's integers would become floats beside the other operand."""
    if not is_literal(indices):
        return indices
    return np.asarray(indices, None if np.size(indices) else np.int32)


def add(a: Array, b: Array) -> Array:
    """`a + b`."""
    return apply("add", a, b)


def sub(a: Array, b: Array) -> Array:
    """`a - b`."""
    return apply("sub", a, b)


def mul(a: Array, b: Array) -> Array:
    """`a * b`."""
    return apply("mul", a, b)


def div(a: Array, b: Array) -> Array:
    """`a / b`, for floats."""
    return apply("div", a, b)


def fma(a: Array, b: Array, c: Array) -> Array:
    """`a * b + c`, rounded once."""
    return apply("fma", a, b, c)


def sqrt(x: Array) -> Array:
    """The square root."""
    return apply("sqrt", x)


def neg(x: Array) -> Array:
    """`-x`."""
    return apply("neg", x)


def abs(x: Array) -> Array:
    """`|x|`."""
    return apply("abs", x)


def maximum(a: Array, b: Array) -> Array:
    """The larger of each pair; NaN if either is."""
    return apply("maximum", a, b)


def minimum(a: Array, b: Array) -> Array:
    """The smaller of each pair; NaN if either is."""
    return apply("minimum", a, b)


def equal(a: Array, b: Array) -> Array:
    """`a == b`."""
    return apply("equal", a, b)


def not_equal(a: Array, b: Array) -> Array:
    """`a != b`."""
    return apply("not_equal", a, b)


def less(a: Array, b: Array) -> Array:
    """`a < b`."""
    return apply("less", a, b)


def less_equal(a: Array, b: Array) -> Array:
    """`a <= b`."""
    return apply("less_equal", a, b)


def greater(a: Array, b: Array) -> Array:
    """`a > b`."""
    return apply("greater", a, b)


def greater_equal(a: Array, b: Array) -> Array:
    """`a >= b`."""
    return apply("greater_equal", a, b)


def select(condition: Array, a: Array, b: Array) -> Array:
    """`a` where `condition` is true, otherwise `b`."""
    return apply("select", condition, a, b)


def bitwise_and(a: Array, b: Array) -> Array:
    """`a & b`, for integer or bool."""
    return apply("bitwise_and", a, b)


def bitwise_or(a: Array, b: Array) -> Array:
    """`a | b`, for integer or bool."""
    return apply("bitwise_or", a, b)


def bitwise_xor(a: Array, b: Array) -> Array:
    """`a ^ b`, for integer or bool."""
    return apply("bitwise_xor", a, b)


def shift_left(x: Array, count: Array) -> Array:
    """`x << count`, with the count taken modulo 32."""
    return apply("shift_left", x, count)


def shift_right(x: Array, count: Array) -> Array:
    """`x >> count`, filling with the sign, with the count taken modulo 32."""
    return apply("shift_right", x, count)


def shift_right_logical(x: Array, count: Array) -> Array:
    """`x >> count`, filling with zeros, with the count taken modulo 32."""
    return apply("shift_right_logical", x, count)


def mul_high(a: Array, b: Array) -> Array:
    """The upper 32 bits of the unsigned product."""
    return apply("mul_high", a, b)


def cast(x: Array, dtype: Any) -> Array:
    """Converts values to another type."""
    return apply("cast", x, dtype=dtype)


def bitcast(x: Array) -> Array:
    """Reads float bits as integer, or integer bits as float."""
    return apply("bitcast", x)


def exp(x: Array) -> Array:
    """`e^x`."""
    return apply("exp", x)


def log(x: Array) -> Array:
    """The natural logarithm."""
    return apply("log", x)


def tanh(x: Array) -> Array:
    """The hyperbolic tangent."""
    return apply("tanh", x)


def erf(x: Array) -> Array:
    """The error function."""
    return apply("erf", x)


def sin(x: Array) -> Array:
    """The sine."""
    return apply("sin", x)


def cos(x: Array) -> Array:
    """The cosine."""
    return apply("cos", x)


def atan(x: Array) -> Array:
    """The arctangent."""
    return apply("atan", x)


def pow(x: Array, y: Array) -> Array:
    """`x` to the power `y`."""
    return apply("pow", x, y)


def round(x: Array, mode: str = "nearest") -> Array:
    """Rounds to an integer: `nearest` with ties to even, `floor`, `ceil` or `trunc`."""
    return apply("round", x, mode=mode)


def div_int(a: Array, b: Array) -> Array:
    """`a / b` for integer, truncated. Dividing by 0 gives 0."""
    return apply("div_int", a, b)


def sigmoid(x: Array) -> Array:
    """`1 / (1 + e^-x)`."""
    return apply("sigmoid", x)


def silu(x: Array) -> Array:
    """`x * sigmoid(x)`."""
    return apply("silu", x)


def relu(x: Array) -> Array:
    """`maximum(x, 0)`."""
    return apply("relu", x)


def leaky_relu(x: Array, negative_slope: float = 0.01) -> Array:
    """`x` where it is positive, otherwise `x * negative_slope`."""
    return apply("leaky_relu", x, negative_slope=negative_slope)


def gelu(x: Array, approximate: str = "none") -> Array:
    """GELU, by the error function, or with `approximate="tanh"`."""
    return apply("gelu", x, approximate=approximate)


def sum(x: Array, axis: Axes | None = -1, keepdims: bool = False) -> Array:
    """The sum along some axes."""
    return apply("sum", x, axis=axis, keepdims=keepdims)


def max(x: Array, axis: Axes | None = -1, keepdims: bool = False) -> Array:
    """The maximum along some axes."""
    return apply("max", x, axis=axis, keepdims=keepdims)


def min(x: Array, axis: Axes | None = -1, keepdims: bool = False) -> Array:
    """The minimum along some axes."""
    return apply("min", x, axis=axis, keepdims=keepdims)


def argmax(x: Array, axis: Axes | None = -1, keepdims: bool = False) -> Array:
    """The index of the first maximum along some axes."""
    return apply("argmax", x, axis=axis, keepdims=keepdims)


def cumsum(x: Array, axis: int = -1) -> Array:
    """The running sum of integer values along an axis."""
    return apply("cumsum", x, axis=axis)


def mean(x: Array, axis: Axes | None = -1, keepdims: bool = False) -> Array:
    """The mean along some axes."""
    return apply("mean", x, axis=axis, keepdims=keepdims)


def mean_abs(x: Array, axis: Axes | None = -1, keepdims: bool = False) -> Array:
    """The mean of `|x|` along some axes."""
    return apply("mean_abs", x, axis=axis, keepdims=keepdims)


def rms(x: Array, axis: Axes | None = -1, keepdims: bool = False) -> Array:
    """The root of the mean of `x²` along some axes."""
    return apply("rms", x, axis=axis, keepdims=keepdims)


def entropy(p: Array, axis: Axes | None = -1, keepdims: bool = False) -> Array:
    """`-Σ p·log(p)` along some axes."""
    return apply("entropy", p, axis=axis, keepdims=keepdims)


def mul_sum(a: Array, b: Array, keepdims: bool = False) -> Array:
    """`sum(a * b)` along the last axis, which is dropped."""
    return apply("mul_sum", a, b, keepdims=keepdims)


def histogram(x: Array, limit: Array) -> Array:
    """The counts of `|x|` in 256 equal bins from 0 to `limit`."""
    return apply("histogram", x, limit)


def log_prob(logits: Array, targets: Array) -> Array:
    """For each row of logits, the log-probability of its class in `targets`."""
    return apply("log_prob", logits, _ids(targets))


def cross_entropy(logits: Array, targets: Array) -> Array:
    """The mean of `-log_prob` over the rows."""
    return apply("cross_entropy", logits, _ids(targets))


def mse_loss(a: Array, b: Array) -> Array:
    """The mean of `(a - b)²`."""
    return apply("mse_loss", a, b)


def stop_gradient(x: Array) -> Array:
    """`x`, as a value that no gradient passes through."""
    return apply("stop_gradient", x)


def softmax(x: Array, axis: int = -1) -> Array:
    """Softmax along an axis."""
    return apply("softmax", x, axis=axis)


def log_softmax(x: Array, axis: int = -1) -> Array:
    """The logarithm of softmax along an axis."""
    return apply("log_softmax", x, axis=axis)


def rms_norm(x: Array, weight: Array, eps: float = 1e-5) -> Array:
    """RMS norm over the last axis."""
    return apply("rms_norm", x, weight, eps=eps)


def layer_norm(x: Array, weight: Array, bias: Array, eps: float = 1e-5) -> Array:
    """Layer norm over the last axis."""
    return apply("layer_norm", x, weight, bias, eps=eps)


def matmul(
    a: Array, b: Array, transpose_a: bool = False, transpose_b: bool = False
) -> Array:
    """The matrix product, batched and broadcast as in NumPy."""
    return apply("matmul", a, b, transpose_a=transpose_a, transpose_b=transpose_b)


def gather(table: Array, ids: Array) -> Array:
    """The rows of `table` at integer `ids`. A negative id counts from the end."""
    return apply("gather", table, _ids(ids))


def scatter_add(table: Array, ids: Array, source: Array) -> Array:
    """`table` with the rows of `source` added at `ids`, in order."""
    return apply("scatter_add", table, _ids(ids), source)


def take(x: Array, ids: Array, axis: int = 0) -> Array:
    """The slices of `x` at integer `ids` along an axis, as NumPy's `take`."""
    return apply("take", x, _ids(ids), axis=axis)


def take_along_axis(x: Array, ids: Array, axis: int = -1) -> Array:
    """The elements of `x` at `ids` along an axis, as NumPy's `take_along_axis`."""
    return apply("take_along_axis", x, _ids(ids), axis=axis)


def scatter(x: Array, ids: Array, source: Array, axis: int = 0) -> Array:
    """`x` with the slices at `ids` replaced by `source`. Of equal ids, the last wins."""
    return apply("scatter", x, _ids(ids), source, axis=axis)


def resample(x: Array, ids: Array, weights: Array, axis: int = -1) -> Array:
    """Resizes an axis. Output `o` is the sum of `weights[o, t] * x[ids[o, t]]`."""
    return apply("resample", x, _ids(ids), weights, axis=axis)


def reshape(x: Array, shape: Axes) -> Array:
    """The same elements in another shape."""
    return apply("reshape", x, shape=shape)


def transpose(x: Array, axes: Axes | None = None) -> Array:
    """Reorders axes: axis `i` of the result is axis `axes[i]` of `x`."""
    return apply("transpose", x, axes=axes)


def broadcast_to(x: Array, shape: Axes) -> Array:
    """Repeats `x` to fill a shape."""
    return apply("broadcast_to", x, shape=shape)


def slice(
    x: Array, axis: int = 0, start: int = 0, end: int | None = None, step: int = 1
) -> Array:
    """Elements `start..end` along an axis, with Python's rules."""
    return apply("slice", x, axis=axis, start=start, end=end, step=step)


def write(target: Array, part: Array, position: Array, axis: int = 0) -> Array:
    """`target` with `part` written at an integer `position` along an axis."""
    return apply("write", target, part, _ids(position), axis=axis)


def rope(x: Array, cos: Array, sin: Array) -> Array:
    """Rotates each pair `(x[i], x[i + d/2])` of the last axis."""
    return apply("rope", x, cos, sin)


def masked_attention(
    q: Array, k: Array, v: Array, mask: Array, scale: float | None = None
) -> Array:
    """Attention in which a float `mask` is added to the scores."""
    return apply("masked_attention", q, k, v, mask, scale=scale)


def random_bits(key: Array, count: int = 1) -> Array:
    """`count` Philox words for each key `[seed low, seed high, stream, position]`."""
    return apply("random_bits", _ids(key), count=count)


def conv(
    x: Array,
    weight: Array,
    stride: Axes = 1,
    padding: Axes = 0,
    dilation: Axes = 1,
    groups: int = 1,
) -> Array:
    """Convolves `[batch, channels, ..]` with `[filters, channels / groups, ..]`."""
    return apply(
        "conv",
        x,
        weight,
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
    )


def conv_transpose(
    x: Array,
    weight: Array,
    stride: Axes = 1,
    padding: Axes = 0,
    dilation: Axes = 1,
    groups: int = 1,
) -> Array:
    """The transpose of `conv`, with a weight of `[channels, filters / groups, ..]`."""
    return apply(
        "conv_transpose",
        x,
        weight,
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
    )


def max_pool(
    x: Array,
    kernel: Axes,
    stride: Axes = 1,
    padding: Axes = 0,
    dilation: Axes = 1,
    ceil_mode: bool = False,
) -> Array:
    """The maximum of each window of `[batch, channels, ..]`."""
    return apply(
        "max_pool",
        x,
        kernel=kernel,
        stride=stride,
        padding=padding,
        dilation=dilation,
        ceil_mode=ceil_mode,
    )


def argmax_pool(
    x: Array,
    kernel: Axes,
    stride: Axes = 1,
    padding: Axes = 0,
    dilation: Axes = 1,
    ceil_mode: bool = False,
) -> Array:
    """The index of each window's maximum."""
    return apply(
        "argmax_pool",
        x,
        kernel=kernel,
        stride=stride,
        padding=padding,
        dilation=dilation,
        ceil_mode=ceil_mode,
    )


def avg_pool(
    x: Array,
    kernel: Axes,
    stride: Axes = 1,
    padding: Axes = 0,
    dilation: Axes = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Array:
    """The average of each window of `[batch, channels, ..]`."""
    return apply(
        "avg_pool",
        x,
        kernel=kernel,
        stride=stride,
        padding=padding,
        dilation=dilation,
        ceil_mode=ceil_mode,
        count_include_pad=count_include_pad,
    )


def top_k(x: Array, k: int, axis: int = -1) -> Array:
    """The `k` largest values along an axis, largest first, and their indices."""
    return apply("top_k", x, k=k, axis=axis)


def sample(
    logits: Array,
    key: Array,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
) -> Array:
    """Draws an index for each row of logits, with that row's key of four integers."""
    return apply(
        "sample", logits, _ids(key), temperature=temperature, top_k=top_k, top_p=top_p
    )


def attention(
    q: Array,
    k: Array,
    v: Array,
    visible: Array = None,
    scale: float | None = None,
    causal: bool = False,
) -> Array:
    """Grouped-query attention over `[.., heads, positions, size]`.

    Each query sees as many leading keys as its entry in `visible`. With `causal`, the last
    query sees every key, the one before it one fewer, and so on.
    """
    counts = [] if visible is None else [_ids(visible)]
    return apply("attention", q, k, v, *counts, scale=scale, causal=causal)


def pad(x: Array, padding: Axes, mode: str = "constant", value: Array = None) -> Array:
    """Pads the last axes, by the amounts at all their starts and then all their ends.

    The mode is `constant`, `edge`, `reflect` or `wrap`.
    """
    values = [] if value is None else [value]
    return apply("pad", x, *values, padding=padding, mode=mode)


def concat(parts: Sequence[Array], axis: int = 0) -> Array:
    """Joins arrays along an axis."""
    return apply("concat", *parts, axis=axis)


def linear(x: Array, weight: Array) -> Array:
    """`x · weightᵀ`, for a weight of `[outputs, inputs]`."""
    return matmul(x, weight, transpose_b=True)
