"""The block types of rule 2, and rule 10, of docs/contract.md."""

from dataclasses import dataclass

import numpy as np

from .forward import F32, Array, const, fma

# Each type's elements, bytes and group.
SIZES = {
    "q8_0": (32, 34, 32),
    "q4_0": (32, 18, 32),
    "q4_1": (32, 20, 32),
    "q5_0": (32, 22, 32),
    "q5_1": (32, 24, 32),
    "iq4_nl": (32, 18, 32),
    "q2_k": (256, 84, 16),
    "q3_k": (256, 110, 16),
    "q4_k": (256, 144, 32),
    "q5_k": (256, 176, 32),
    "q6_k": (256, 210, 16),
    "iq4_xs": (256, 136, 32),
}
TABLE = np.array(
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]
)


@dataclass
class Blocks:
    """A tensor of a block type. Each array has an entry for every element."""

    group: int
    quants: Array
    scales: Array
    offsets: Array | None

    def widened(self) -> Array:
        products = self.scales * self.quants.astype(F32)
        return np.asarray(products if self.offsets is None else products + self.offsets)


class Fields:
    """The page's B, S, H, low, bit and field, as arrays of `[block, element]`."""

    def __init__(self, dtype: str, data: Array) -> None:
        elements, size, group = SIZES[dtype]
        self.blocks = data.reshape(-1, size).astype(np.int64)
        self.i = np.arange(elements)
        self.g = self.i // group

    def byte(self, j: Array | int) -> Array:
        return np.asarray(self.blocks[:, np.broadcast_to(j, self.i.shape)])

    def signed(self, j: Array) -> Array:
        return self.byte(j).astype("i1").astype(np.int64)

    def half(self, j: int, times: Array | int = 1) -> Array:
        value = (self.byte(j) + 256 * self.byte(j + 1)).astype("u2").view("f2")
        return np.asarray(value.astype(F32) * np.asarray(times, F32))

    def low(self, at: int, n: int) -> Array:
        i = self.i
        return np.asarray(
            self.byte(at + i // (2 * n) * n + i % n) >> i // n % 2 * 4 & 15
        )

    def bit(self, at: int) -> Array:
        return np.asarray(self.byte(at + self.i // 8) >> self.i % 8 & 1)

    def field(self, at: int, w: int) -> Array:
        byte = self.byte(at + self.i * w // 256 * 32 + self.i % 32)
        return np.asarray(byte >> self.i // 32 * w % 8 & 2**w - 1)


def parts(dtype: str, f: Fields) -> tuple[Array, Array, Array | None]:
    """The quants, the scales and any offsets."""
    byte, half, low, g = f.byte, f.half, f.low, f.g
    match dtype:
        case "q8_0":
            return f.signed(2 + f.i), half(0), None
        case "q4_0":
            return low(2, 16) - 8, half(0), None
        case "q4_1":
            return low(4, 16), half(0), half(2)
        case "q5_0":
            return low(6, 16) + 16 * f.bit(2) - 16, half(0), None
        case "q5_1":
            return low(8, 16) + 16 * f.bit(4), half(0), half(2)
        case "iq4_nl":
            return TABLE[low(2, 16)], half(0), None
        case "q2_k":
            return f.field(16, 2), half(80, byte(g) & 15), -half(82, byte(g) >> 4)
        case "q3_k":
            m3 = byte(96 + g % 8) >> g // 8 * 4 & 15
            m3 += 16 * (byte(104 + g % 4) >> g // 4 * 2 & 3)
            return f.field(32, 2) + 4 * f.field(0, 1) - 4, half(108, m3 - 32), None
        case "q4_k" | "q5_k":
            m = (byte(8 + g) & 15) + 16 * (byte(g) >> 6)
            m = np.where(g < 4, byte(4 + g) & 63, m)
            o = (byte(8 + g) >> 4) + 16 * (byte(4 + g) >> 6)
            o = np.where(g < 4, byte(8 + g) & 63, o)
            if dtype == "q4_k":
                return low(16, 32), half(0, m), -half(2, o)
            return low(48, 32) + 16 * f.field(16, 1), half(0, m), -half(2, o)
        case "q6_k":
            quants = low(0, 64) + 16 * f.field(128, 2) - 32
            return quants, half(208, f.signed(192 + g)), None
        case "iq4_xs":
            m4 = byte(4 + g // 2) >> g % 2 * 4 & 15
            m4 += 16 * (byte(2 + g // 4) >> g % 4 * 2 & 3)
            return TABLE[low(8, 16)], half(0, m4 - 32), None
    raise ValueError(f"{dtype} is no block type")


def read(dtype: str, shape: list[int], data: Array) -> Blocks:
    quants, scales, offsets = parts(dtype, Fields(dtype, data))
    offsets = None if offsets is None else offsets.reshape(shape)
    return Blocks(
        SIZES[dtype][2], quants.reshape(shape), scales.reshape(shape), offsets
    )


def linear_int8(x: Array, w: Blocks) -> Array:
    blocks = x.reshape(*x.shape[:-1], -1, 32)
    steps = np.abs(blocks).max(axis=-1, keepdims=True) / F32(127)
    v = blocks / steps
    q = np.where(np.isnan(v), 0, np.rint(np.clip(v, -127, 127)))
    q = q.astype(np.int64).reshape(x.shape)

    t = const(0)
    for start in range(0, x.shape[-1], 256):
        c = const(0)
        for k in range(start, min(start + 256, x.shape[-1]), w.group):
            group = q[..., k : k + w.group]
            p = (group @ w.quants[:, k : k + w.group].T).astype(F32) * w.scales[:, k]
            if w.offsets is not None:
                p = fma(group.sum(axis=-1, keepdims=True), w.offsets[:, k], p)
            c = fma(p, steps[..., k // 32, :], c)
        t = t + c
    return t
