"""SGD and AdamW, as docs/contract-training.md defines them."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from .composites import total
from .forward import F32, I32, OPS, Array, const, fma, tanh
from .statistics import moving_average
from .tape import Value

LN2, SQRT2 = 0.6931471805599453, 1.4142135623730951


@dataclass
class Settings:
    rate: float = 0
    decay: float = 0
    clip: float | str = math.inf
    warmup: int = 0
    end: int | None = None
    left: float = 0
    momentum: float = 0
    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8


def ln(x: float) -> float:
    """The host's logarithm, in f64."""
    if x == 0:
        return -math.inf
    m, e = math.frexp(x)
    if m * 2 <= SQRT2:
        m, e = m * 2, e - 1
    z, s = (m - 1) / (m + 1), 0.0
    for k in range(11, -1, -1):
        s = s * (z * z) + 1 / (2 * k + 1)
    return e * LN2 + 2 * z * s


def correction(beta: float, t: Array) -> Array:
    h = tanh(t * F32(ln(float(F32(beta))) * -0.5))
    return np.asarray((h + h) / (h + 1))


def adamw(
    w: Array, m: Array, v: Array, g: Array, factors: Array, apply: Array, **given: Any
) -> tuple[Array, Array, Array]:
    if not apply:
        return w, m, v
    s = Settings(**given)
    scale, keep, step, root = factors
    d = g * scale
    m = fma(d - m, 1 - F32(s.beta1), m)
    v = fma(d * (1 - F32(s.beta2)), d, v * F32(s.beta2))
    return w * keep - m / (np.sqrt(v) / root + F32(s.eps)) * step, m, v


def scheduled_rate(s: Settings, t: Array) -> Array:
    r = np.array(s.rate, F32)
    if s.warmup > 0:
        r = r * np.minimum(t / F32(s.warmup), 1)
    if s.end is not None:
        done = np.clip((t - (F32(s.warmup) + 1)) / F32(s.end - s.warmup), 0, 1)
        cos = OPS["cos"](np.atleast_1d(done * const(0x40490FDB)))[0]
        r = r * fma((cos + 1) * 0.5, 1 - F32(s.left), s.left)
    return r


def update(name: str, pairs: list[Array], given: dict[str, Any]) -> list[Array]:
    """Take every step, and give all the state, sorted by name."""
    s = Settings(**{"decay": 0.01 if name == "adamw" else 0, **given})
    state = {"optimizer.steps": np.array(0, I32)}
    moments = {"adamw": "mv", "sgd": "m" if s.momentum else ""}[name]
    for i, weights in enumerate(pairs[::2]):
        state[str(i)] = weights
        state |= {f"optimizer.{k}.{i}": np.zeros_like(weights) for k in moments}
    if s.clip == "auto":
        state["optimizer.norm"] = np.zeros(4, F32)

    for gradients in zip(*pairs[1::2]):
        norm = np.sqrt(total(Value(g * g) for g in gradients).data)
        t = np.asarray(state["optimizer.steps"] + 1, F32)
        r = scheduled_rate(s, t)
        if not (np.isfinite(norm) and np.isfinite(r)):
            continue
        state["optimizer.steps"] += 1
        if s.clip == "auto":
            limit = F32(state["optimizer.norm"][0] or np.inf)
            state["optimizer.norm"] = moving_average(state["optimizer.norm"], norm)[0]
        else:
            limit = F32(s.clip)
        scale = np.minimum(limit / (norm + F32(1e-6)), 1)
        keep = 1 - r * F32(s.decay)
        for i, g in enumerate(gradients):
            w, m, v = str(i), f"optimizer.m.{i}", f"optimizer.v.{i}"
            if name == "adamw":
                step, root = r / correction(s.beta1, t), np.sqrt(correction(s.beta2, t))
                factors = np.array([scale, keep, step, root])
                state[w], state[m], state[v] = adamw(
                    state[w], state[m], state[v], g, factors, np.array(True), **given
                )
            else:
                d = g * scale
                if s.momentum:
                    d = state[m] = fma(state[m], s.momentum, d)
                state[w] = state[w] * keep - d * r
    return [state[key] for key in sorted(state)]
