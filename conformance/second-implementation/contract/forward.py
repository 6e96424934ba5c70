"""Rules 1 to 8 of docs/contract.md."""

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]
Axes = int | tuple[int, ...]
F32, I32, U32 = np.float32, np.int32, np.uint32

# Rules 1 and 2. A narrow tensor is held as its exact f32 copy.


def bits(x: Array) -> Array:
    return np.where(np.isnan(x), I32(0x7FC00000), x.view(I32))


def const(pattern: int) -> Array:
    return np.array(pattern, U32).view(F32)


def fma(a: ArrayLike, b: ArrayLike, c: ArrayLike) -> Array:
    """The product is exact in f64. Rounding the sum to odd avoids double rounding."""
    x, y, z = (np.asarray(v, F32).astype(np.float64) for v in (a, b, c))
    p = x * y
    s = np.asarray(p + z)
    error = (p - (s - (s - p))) + (z - (s - p))
    move = np.isfinite(s) & (error != 0) & (s.view(np.int64) & 1 == 0)
    return np.where(move, np.nextafter(s, np.copysign(np.inf, error)), s).astype(F32)


def mul_high(a: Array, b: Array) -> Array:
    product = a.astype(U32).astype(np.uint64) * b.astype(U32)
    return np.asarray(product >> 32).astype(I32)


def cast(x: Array, dtype: str) -> Array:
    if dtype == "bool":
        return np.asarray(x != 0)
    if dtype == "i32":
        wide = np.nan_to_num(x.astype(np.float64))
        return np.asarray(np.clip(wide, -(2**31), 2**31 - 1), I32)
    x = x.astype(F32)
    if dtype == "f16":
        return x.astype(np.float16).astype(F32)
    if dtype == "bf16":
        i = bits(x)
        return np.asarray((i + 0x7FFF + (i >> 16 & 1)) & ~0xFFFF).view(F32)
    return x


# Rules 3, 4 and 5


def matmul(
    a: Array, b: Array, transpose_a: bool = False, transpose_b: bool = False
) -> Array:
    a = a.swapaxes(-1, -2) if transpose_a else a
    b = b.swapaxes(-1, -2) if transpose_b else b
    t = const(0)
    for start in range(0, a.shape[-1], 128):
        c = const(0)
        for k in range(start, min(start + 128, a.shape[-1])):
            c = fma(a[..., :, k, None], b[..., None, k, :], c)
        t = t + c
    return t


def rows(x: Array, axis: Axes) -> Array:
    """Move the axes to the end and flatten them in row-major order."""
    axes = sorted(int(a) % x.ndim for a in np.atleast_1d(axis))
    x = np.moveaxis(x, axes, range(-len(axes), 0))
    return x.reshape(*x.shape[: -len(axes)], -1)


def total(x: Array, axis: Axes = -1) -> Array:
    x = rows(x, axis)
    x = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % 1024)])
    blocks = x.reshape(*x.shape[:-1], -1, 32, 32)
    lane = np.zeros_like(blocks[..., 0, :])
    for i in range(32):
        lane = lane + blocks[..., i, :]
    for w in (16, 8, 4, 2, 1):
        lane = lane[..., :w] + lane[..., w : 2 * w]
    return lane[..., 0, 0] if lane.shape[-2] == 1 else total(lane[..., 0])


def attention(
    q: Array,
    k: Array,
    v: Array,
    counts: Array | None = None,
    scale: float | None = None,
    causal: bool = False,
) -> Array:
    *batch, heads, queries, depth = q.shape
    kv_heads, keys = k.shape[-3:-1]
    if counts is None:
        seen = np.maximum(0, keys - queries + np.arange(queries) + 1)
        counts = seen if causal else np.array(keys)
    counts = np.broadcast_to(counts, (*batch, queries))
    factor = F32(1 / math.sqrt(depth) if scale is None else scale)
    out = np.zeros((*q.shape[:-1], v.shape[-1]), F32)
    for *b, h, t in np.ndindex(q.shape[:-1]):
        if n := int(counts[*b, t]):
            kv = (*b, h // (heads // kv_heads))
            s = matmul(q[*b, h, t][None], k[kv][:n].T) * factor
            p = cut_exp(s - largest(s))
            out[*b, h, t] = matmul(p, v[kv][:n])[0] / total(p)
    return out


# Rule 6


def poly(x: Array, coefficients: str) -> Array:
    *rest, y = (const(int(c, 16)) for c in coefficients.split())
    for c in reversed(rest):
        y = fma(y, x, c)
    return y


def signed(y: Array, x: Array) -> Array:
    return np.asarray(bits(y) ^ (bits(x) & -0x80000000)).view(F32)


def exp(x: Array, tail: Array | None = None) -> Array:
    x = np.where(x < -104, -104, x)
    x = np.where(x > 89, 89, x)
    t = fma(x, const(0x3FB8AA3B), const(0x4B400000))
    u = const(0x4B400000) - t
    r = fma(u, const(0xB102E308), fma(u, const(0x3F317218), x))
    r = r if tail is None else r + tail
    y = fma(fma(poly(r, "3efffffe 3e2aaa49 3d2aac57 3c091cbf 3ab52749"), r, 1), r, 1)
    n = bits(t) - 0x4B400000
    h = n >> 1
    first, second = ((h + 127) << 23).view(F32), ((n - h + 127) << 23).view(F32)
    return np.asarray(y * first * second)


def cut_exp(x: Array) -> Array:
    return np.where(x < -32, 0, exp(x))


def split(x: Array) -> tuple[Array, Array]:
    small = x < const(0x00800000)
    i = bits(np.where(small, x * 8388608, x)) - 0x3F3504F3
    e = ((i >> 23) - np.where(small, 23, 0)).astype(F32)
    return e, ((i & 0x7FFFFF) + 0x3F3504F3).view(F32) - 1


def log(x: Array) -> Array:
    e, f = split(x)
    low = "befffffc 3eaaaaa8 be80021c 3e4cd214 be2a1201"
    p = poly(f, low + " 3e113595 be07a787 3e043f30 bd9c1f5e")
    y = fma(e, const(0x3F317218), fma(e, const(0xB102E308), fma(f * f, p, f)))
    special = [np.isnan(x) | (x < 0), x == 0, x == np.inf]
    return np.select(special, [F32(np.nan), F32(-np.inf), F32(np.inf)], y)


def tanh(x: Array) -> Array:
    a = abs(x)
    s = a * a
    near = fma(poly(s, "beaaaa99 3e08837b bd5c1ad2 3ca8fc67 bbba8671") * s, a, a)
    far = 1 - 2 / (exp(a + a) + 1)
    return signed(np.where(a < 0.625, near, far), x)


def erf(x: Array) -> Array:
    a = np.where(abs(x) > 4, 4, abs(x))
    p = poly(a * a, "3e0375d4 bec0939f 3de71673 bcdbfb8d 3ba9f912 ba51a8af 38a3b8fe")
    q = poly(a - 1, "bfecbfe0 c028e4c4 bf57da3a bd28f7d3 3c1a73a2 babee8ce 38acb691")
    return signed(np.where(a < 1, fma(p, a, a), 1 - exp(q)), x)


def reduce(a: Array) -> tuple[Array, Array, Array]:
    table = 0x00000000A2F9836E4E441529FC2757D1F534DDC0DB6295993C439041FE5163AB
    i = bits(a).astype(object)
    w = (table >> (256 - 96 - ((i >> 23) - 120))) % 2**96
    p = ((((i & 0x7FFFFF) | 0x800000) * w) % 2**96) >> 32
    n = ((p + 2**61) >> 62) % 4
    fraction = (p + 2**61) % 2**62 - 2**61
    top = (fraction >> 41).astype(F32) * 2**-21
    mid = ((fraction >> 20) % 2**21).astype(F32) * 2**-42
    low = (fraction % 2**20).astype(F32) * 2**-62
    rough = top + mid
    rest = top - rough + mid + low
    f = rough + rest
    err = rough - f + rest
    half_pi = const(0x3FC90FDB)
    r = f * half_pi
    tail = fma(err, half_pi, fma(f, const(0xB33BBD2E), fma(f, half_pi, -r)))
    return n.astype(I32), r, tail


def wave(a: Array, quarters: int) -> Array:
    small = a < const(0x3F490FDB)
    n, r, tail = reduce(a)
    n = np.where(small, 0, n) + quarters
    r, tail = np.where(small, a, r), np.where(small, 0, tail)
    s = r * r
    sine = fma(poly(s, "be2aaaa3 3c0883bc b94ca9ff") * s, r, tail) + r
    cosine = fma(poly(s, "bf000000 3d2aaaa5 bab60614 37ccf406"), s, -(r * tail)) + 1
    y = np.where(n & 1, cosine, sine)
    return np.where(np.isfinite(a), np.where(n & 2, -y, y), np.nan)


# Rule 7


def rank(x: Array) -> Array:
    """Integers in the order of the floats, with -0 below +0 and NaN highest."""
    i = bits(x).astype(np.int64)
    return np.where(i < 0, i ^ 0x7FFFFFFF, i)


def argmax(x: Array, axis: Axes = -1) -> Array:
    return np.asarray(rank(rows(x, axis)).argmax(-1), I32)


def largest(x: Array, axis: Axes = -1) -> Array:
    x = rows(x, axis)
    return np.take_along_axis(x, argmax(x)[..., None], -1)[..., 0]


def maximum(a: Array, b: Array) -> Array:
    return np.where(rank(a) < rank(b), b, a)


def top_k(x: Array, k: int) -> tuple[Array, Array]:
    ids = np.argsort(-rank(x), kind="stable")[..., :k]
    return np.take_along_axis(x, ids, -1), ids.astype(I32)


def scatter_add(table: Array, ids: Array, parts: Array) -> Array:
    out = table.copy()
    for i in np.ndindex(ids.shape):
        out[ids[i]] += parts[i]
    return out


def random_bits(key: Array, count: int = 1) -> Array:
    words = key.astype(U32).astype(np.uint64)
    k0, k1, stream, position = (words[..., i, None] for i in range(4))
    block = np.arange((count + 3) // 4, dtype=np.uint64)
    c0, c1, c2, c3 = np.broadcast_arrays(block, np.uint64(0), position, stream)
    for _ in range(10):
        p, q = 0xCD9E8D57 * c2, 0xD2511F53 * c0
        c0, c1, c2, c3 = (p >> 32) ^ c1 ^ k0, p % 2**32, (q >> 32) ^ c3 ^ k1, q % 2**32
        k0, k1 = (k0 + 0x9E3779B9) % 2**32, (k1 + 0xBB67AE85) % 2**32
    out = np.stack([c0, c1, c2, c3], -1).reshape(*key.shape[:-1], -1)
    return out[..., :count].astype(I32)


# Rule 8


def sigmoid(x: Array) -> Array:
    e = exp(-abs(x))
    return np.asarray(np.where(x < 0, e, 1) / (e + 1))


def gelu(x: Array, approximate: str = "none") -> Array:
    if approximate == "tanh":
        y = tanh(fma(x * x * const(0x3D372713), x, x) * const(0x3F4C422A))
    else:
        y = erf(x * const(0x3F3504F3))
    return np.asarray((x * 0.5) * (y + 1))


def softmax(x: Array, axis: int = -1) -> Array:
    e = exp(x - np.expand_dims(largest(x, axis), axis))
    return np.asarray(e / np.expand_dims(total(e, axis), axis))


def log_softmax(x: Array, axis: int = -1) -> Array:
    d = x - np.expand_dims(largest(x, axis), axis)
    return np.asarray(d - log(np.expand_dims(total(cut_exp(d), axis), axis)))


def mean(x: Array) -> Array:
    return total(x)[..., None] / F32(x.shape[-1])


def rms_norm(x: Array, w: Array, eps: float = 1e-5) -> Array:
    return np.asarray(x / np.sqrt(mean(x * x) + F32(eps)) * w)


def rope(x: Array, cos: Array, sin: Array) -> Array:
    a, b = np.split(x, 2, -1)
    return np.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def draw(logits: Array, key: Array, temperature: float, k: int, p: float) -> int:
    if temperature == 0:
        return int(argmax(logits))
    n = len(logits)
    z = (logits - largest(logits)) / F32(temperature)
    k = min(k, n) if k else n
    z, ids = (z, np.arange(n)) if k == n and F32(p) == 1 else top_k(z, k)
    w = cast(fma(softmax(z), 2**30, 0.5), "i32")
    c = np.cumsum(w, dtype=I32)
    mass = (c[c - w < math.ceil(F32(p) * 2**30)] if F32(p) < 1 else c).max()
    if mass == 0:
        return int(argmax(logits))
    target = mul_high(random_bits(key), np.array(mass))
    return int(ids[np.argmax(target < c)])


def sample(
    logits: Array, key: Array, temperature: float = 1, top_k: int = 0, top_p: float = 1
) -> Array:
    out = np.zeros(logits.shape[:-1], I32)
    for i in np.ndindex(out.shape):
        out[i] = draw(logits[i], key[i], temperature, top_k, top_p)
    return out


def write(target: Array, part: Array, position: Array, axis: int = 0) -> Array:
    out, start = target.copy(), int(position)
    out.swapaxes(0, axis)[start : start + part.shape[axis]] = part.swapaxes(0, axis)
    return out


def chain(*inputs: Array, program: str) -> Array:
    values = list(inputs)
    for op, operands in re.findall(r"(\w+)\(([\d,]+)\)", program):
        values.append(OPS[op](*(values[int(i)] for i in operands.split(","))))
    return values[-1]


OPS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "fma": fma,
    "sqrt": np.sqrt,
    "neg": np.negative,
    "abs": np.abs,
    "maximum": maximum,
    "minimum": lambda a, b: -maximum(-a, -b),
    "equal": np.equal,
    "not_equal": np.not_equal,
    "less": np.less,
    "less_equal": np.less_equal,
    "greater": np.greater,
    "greater_equal": np.greater_equal,
    "select": np.where,
    "bitwise_and": np.bitwise_and,
    "bitwise_or": np.bitwise_or,
    "bitwise_xor": np.bitwise_xor,
    "shift_left": lambda a, b: a << (b & 31),
    "shift_right": lambda a, b: a >> (b & 31),
    "shift_right_logical": lambda a, b: (a.view(U32) >> (b & 31).view(U32)).view(I32),
    "mul_high": mul_high,
    "bitcast": lambda x: bits(x) if x.dtype == F32 else x.view(F32),
    "cast": cast,
    "matmul": matmul,
    "sum": total,
    "cumsum": lambda x, axis=-1: np.cumsum(x, axis, I32),
    "attention": attention,
    "exp": exp,
    "log": log,
    "tanh": tanh,
    "erf": erf,
    "sin": lambda x: signed(wave(abs(x), 0), x),
    "cos": lambda x: wave(abs(x), 1),
    "max": largest,
    "min": lambda x, axis=-1: -largest(-x, axis),
    "argmax": argmax,
    "top_k": top_k,
    "random_bits": random_bits,
    "sample": sample,
    "sigmoid": sigmoid,
    "silu": lambda x: x * sigmoid(x),
    "relu": lambda x: np.where(x <= 0, 0, x),
    "gelu": gelu,
    "softmax": softmax,
    "log_softmax": log_softmax,
    "rms_norm": rms_norm,
    "layer_norm": lambda x, w, b, eps=1e-5: rms_norm(x - mean(x), w, eps) + b,
    "rope": rope,
    "gather": lambda table, indices: table[indices],
    "scatter_add": scatter_add,
    "reshape": lambda x, shape: x.reshape(shape),
    "transpose": np.transpose,
    "broadcast_to": np.broadcast_to,
    "slice": lambda x, axis=0, start=0, end=None, step=1: x.take(
        range(x.shape[axis])[start:end:step], axis
    ),
    "concat": lambda *parts, axis=0: np.concatenate(parts, axis),
    "write": write,
    "copy": np.copy,
    "stop_gradient": np.copy,
    "chain": chain,
}
