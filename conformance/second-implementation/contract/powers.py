"""`atan` and `pow` of rule 6, and `round` and `div_int` of rule 8."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .forward import F32, I32, Array, bits, const, exp, fma, poly, signed, split

Pair = tuple[Array, Array]


def atan(x: Array) -> Array:
    a = abs(x)
    t = np.where(a > 1, 1 / a, a)
    s = t * t
    low = "beaaaa9f 3e4cc8f2 be121042 3de0460d bdac040a"
    p = poly(s, low + " 3d6d1265 bcfeb7de 3c320872 bae996d6") * s
    far = fma(p, -t, const(0xB33BBD2E)) - t + const(0x3FC90FDB)
    return signed(np.where(a > 1, far, fma(p, t, t)), x)


def two_sum(a: Array, b: Array) -> Pair:
    return a + b, a - (a + b) + b


def times(a: Pair, b: Pair) -> Pair:
    p = a[0] * b[0]
    return p, fma(a[1], b[0], fma(a[0], b[1], fma(a[0], b[0], -p)))


def plus(a: Pair, b: Pair) -> Pair:
    s, error = two_sum(a[0], b[0])
    return s, error + (a[1] + b[1])


def power(x: Array, y: Array) -> Array:
    e, f = split(x)
    d = two_sum(np.array(2, F32), f)
    z0 = f / d[0]
    z = z0, fma(-z0, d[1], fma(-z0, d[0], f)) / d[0]
    s = times(z, z)
    rest = poly(s[0], "3ecccccc 3e9249db 3e631ed4 3e4841f6") * s[0]
    c = two_sum(const(0x3F2AAAAB), rest)
    odd = times(times(s, z), (c[0], c[1] + const(0xB2AAAAAB)))
    m = plus((z[0] + z[0], z[1] + z[1]), odd)
    log = two_sum(*plus((e * const(0x3F317200), e * const(0x35BFBE8E)), m))
    p = y * log[0]
    tail = fma(y, log[1], fma(y, log[0], -p))
    return exp(p, np.where(abs(p) < 128, tail, 0))


def ieee_pow(x: Array, y: Array) -> Array:
    a = abs(x)
    is_ordinary = (a > 0) & np.isfinite(a) & np.isfinite(y)
    limit = np.where((a < 1) != (y < 0), F32(0), F32(np.inf))
    size = np.where(a == 1, 1, np.where(is_ordinary, power(a, y), limit))
    is_integer = np.rint(y) == y
    is_odd = is_integer & (np.rint(y / 2) != y / 2)
    result = np.where(is_odd & (bits(x) < 0), -size, size)
    is_complex = (x < 0) & np.isfinite(x) & ~is_integer
    result = np.where(np.isnan(x) | np.isnan(y) | is_complex, np.nan, result)
    return np.where((x == 1) | (y == 0), 1, result)


def div_int(a: Array, b: Array) -> Array:
    a, b = a.astype(np.int64), b.astype(np.int64)
    size = abs(a) // np.maximum(abs(b), 1)
    return np.asarray(size * np.sign(a) * np.sign(b)).astype(I32)


ROUNDINGS = {"nearest": np.rint, "floor": np.floor, "ceil": np.ceil, "trunc": np.trunc}
OPS: dict[str, Callable[..., Any]] = {
    "atan": atan,
    "pow": ieee_pow,
    "round": lambda x, mode="nearest": ROUNDINGS[mode](x),
    "div_int": div_int,
}
