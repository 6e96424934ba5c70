"""Times PyTorch's decoding of a Llama with a `random:` model's shape, as a peer of ours.

It needs only torch. Weights, activations and the cache are bf16, as PyTorch's users have
them. On a GPU the step is replayed as a CUDA graph, so Python's time does not count.
Every step attends to `--depth` keys and its own.
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.nn import functional


@dataclass(frozen=True)
class Shape:
    vocabulary: int
    hidden: int
    feed_forward: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int


SHAPES = {
    "random:tiny": Shape(256, 160, 224, 2, 4, 2, 32),
    "random:8b": Shape(128256, 4096, 14336, 32, 32, 8, 128),
}


def weight(rows: int, columns: int) -> torch.Tensor:
    radius = (3 / columns) ** 0.5
    return torch.empty(rows, columns).uniform_(-radius, radius)


def normalise(x: torch.Tensor, gain: torch.Tensor) -> torch.Tensor:
    return functional.rms_norm(x, gain.shape, gain, 1e-5)


class Layer:
    def __init__(self, shape: Shape, depth: int) -> None:
        self.shape = shape
        self.gains = torch.ones(2, shape.hidden)
        self.heads = [shape.heads, shape.kv_heads, shape.kv_heads]
        self.qkv = weight(sum(self.heads) * shape.head_dim, shape.hidden)
        self.output = weight(shape.hidden, shape.heads * shape.head_dim)
        self.gate_up = weight(2 * shape.feed_forward, shape.hidden)
        self.down = weight(shape.hidden, shape.feed_forward)
        self.keys, self.values = torch.randn(
            2, 1, shape.kv_heads, depth + 1, shape.head_dim
        )
        angles = torch.rand(shape.head_dim // 2)
        self.cos, self.sin = angles.cos(), angles.sin()

    def rope(self, x: torch.Tensor) -> torch.Tensor:
        a, b = x.chunk(2, -1)
        return torch.cat([a * self.cos - b * self.sin, b * self.cos + a * self.sin], -1)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        qkv = functional.linear(normalise(x, self.gains[0]), self.qkv)
        q, k, v = qkv.view(1, -1, 1, self.shape.head_dim).split(self.heads, 1)
        self.keys[:, :, -1:] = self.rope(k)
        self.values[:, :, -1:] = v
        mixed = functional.scaled_dot_product_attention(
            self.rope(q), self.keys, self.values, enable_gqa=True
        )
        x = x + functional.linear(mixed.reshape(1, -1), self.output)
        both = functional.linear(normalise(x, self.gains[1]), self.gate_up)
        gate, up = both.chunk(2, -1)
        return x + functional.linear(functional.silu(gate) * up, self.down)


def decoder(shape: Shape, depth: int) -> tuple[Callable[[], None], torch.Tensor]:
    """A step, and the token that it replaces by the next."""
    embedding, head = (weight(shape.vocabulary, shape.hidden) for _ in range(2))
    gain = torch.ones(shape.hidden)
    layers = [Layer(shape, depth) for _ in range(shape.layers)]
    token = torch.zeros(1, dtype=torch.int64)

    def step() -> None:
        x = functional.embedding(token, embedding)
        for layer in layers:
            x = layer(x)
        token.copy_(functional.linear(normalise(x, gain), head).argmax(-1))

    return step, token


def captured(step: Callable[[], None]) -> Callable[[], None]:
    """Libraries start up in the first steps, which must be on another stream."""
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    replay: Callable[[], None] = graph.replay
    return replay


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument(
        "--model", choices=SHAPES, default="random:8b", help="its shape"
    )
    parser.add_argument("--device", default="cuda:0", help="such as cpu")
    parser.add_argument(
        "--depth", type=int, nargs="+", default=[0], help="cached tokens"
    )
    parser.add_argument("--decode", type=int, default=64, help="timed tokens")
    args = parser.parse_args()

    device = torch.device(args.device)
    if min(args.depth) < 0 or args.decode < 1:
        parser.error("--depth is 0 or more, and --decode is 1 or more")
    if device.type == "cuda" and not torch.cuda.is_available():
        parser.error("this PyTorch has no CUDA device; give --device cpu")
    name = device.type
    if device.type == "cuda":
        torch.cuda.set_device(device)
        name = torch.cuda.get_device_name(device)
    torch.set_default_device(device)
    torch.set_default_dtype(torch.bfloat16)
    print(f"{args.model} in PyTorch {torch.__version__} on {name}")
    for depth in args.depth:
        step, token = decoder(SHAPES[args.model], depth)
        run = captured(step) if device.type == "cuda" else step
        run()
        start = time.perf_counter()
        for _ in range(args.decode):
            run()
            token.item()
        rate = args.decode / (time.perf_counter() - start)
        print(
            f"decode {args.decode} tokens {rate:.1f} tokens/s on {name}, after {depth} tokens"
        )
        del step, run


if __name__ == "__main__":
    main()
