"""Time an ONNX model in onnxruntime, as `isobit bench` does, and print JSON.

Usage: peer_onnx.py MODEL.onnx INPUTS.npz THREADS SECONDS
"""

import json
import re
import sys
import time
from pathlib import Path
from statistics import median

import numpy as np


def main() -> None:
    model, arrays, threads, seconds = sys.argv[1:]
    status = Path("/proc/self/status").read_text(encoding="utf-8")
    python_kib = int(re.findall(r"VmRSS:\s*(\d+)", status)[0])
    # Its library counts toward its memory, as our executable does. Python and NumPy do not.
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(threads)
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    inputs = dict(np.load(arrays))
    session.run(None, inputs)
    times: list[float] = []
    while len(times) < 3 or sum(times) < float(seconds):
        start = time.perf_counter()
        session.run(None, inputs)
        times.append(time.perf_counter() - start)
    print(json.dumps({"run_ms": 1e3 * median(times), "python_mib": python_kib / 1024}))


if __name__ == "__main__":
    main()
