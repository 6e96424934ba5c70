"""Answer exported matmul cases with NumPy. Usage: numpy_matmul.py DIR"""

import json
import sys
from pathlib import Path

import numpy as np

folder = Path(sys.argv[1])
for case in json.loads((folder / "manifest.json").read_text())["cases"]:
    if case["op"] != "matmul":
        continue
    a, b = (np.load(folder / x["file"]).astype(np.float32) for x in case["inputs"])
    if case["attributes"]["transpose_a"]:
        a = a.swapaxes(-1, -2)
    if case["attributes"]["transpose_b"]:
        b = b.swapaxes(-1, -2)
    # Some cases overflow, or hold NaN, on purpose.
    with np.errstate(all="ignore"):
        np.save(folder / case["outputs"][0]["file"], a @ b)
