"""Time one op in a peer: matmul in NumPy's OpenBLAS, and the others in PyTorch.

Prints the median of the calls' seconds, as JSON.
"""

import argparse
import ctypes
import json
import os
import statistics
import time
from collections.abc import Callable

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def openblas(shapes: list[list[int]], threads: int) -> Callable[[], object]:
    os.environ["OPENBLAS_NUM_THREADS"] = str(threads)
    # These would keep it from choosing its best kernels.
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(name, None)
    import numpy as np

    blas = np.show_config("dicts")["Build Dependencies"]["blas"]["name"]
    if "openblas" not in blas:
        raise SystemExit(f"this NumPy has {blas}, not OpenBLAS")
    random = np.random.default_rng(0)
    a, b = (random.uniform(-1, 1, shape).astype(np.float32) for shape in shapes)
    out = a @ b
    return lambda: np.matmul(a, b, out=out)


def pytorch(op: str, shapes: list[list[int]], threads: int) -> Callable[[], object]:
    import torch

    # Otherwise glibc maps each temporary afresh, and page faults take most of the time.
    for setting in (M_TRIM_THRESHOLD, M_MMAP_THRESHOLD):
        ctypes.CDLL(None).mallopt(setting, 32 << 20)

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    x, *weight = (torch.rand(shape) * 2 - 1 for shape in shapes)
    out = torch.empty_like(x)
    # Where it can, it is spared allocating its result, as isobit is.
    return {
        "softmax": lambda: torch.softmax(x, -1, out=out),
        "silu": lambda: torch.ops.aten.silu.out(x, out=out),
        "rms_norm": lambda: torch.rms_norm(x, shapes[1], weight[0], 1e-5),
    }[op]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--op", required=True)
    parser.add_argument("--shape", action="append", required=True)
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--repeat", type=int, required=True)
    args = parser.parse_args()
    shapes = [[int(size) for size in shape.split("x")] for shape in args.shape]
    if args.op == "matmul":
        call = openblas(shapes, args.threads)
    else:
        call = pytorch(args.op, shapes, args.threads)
    seconds = []
    for _ in range(args.repeat + 1):
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    print(json.dumps({"seconds": statistics.median(seconds[1:])}))


if __name__ == "__main__":
    main()
