"""Time sentence-transformers on a file with a text on each line, and print JSON.

Usage: peer_embed.py MODEL TEXTS.txt THREADS
"""

import json
import sys
import time
from pathlib import Path

import torch
from sentence_transformers import SentenceTransformer


def main() -> None:
    name, path, threads = sys.argv[1:]
    torch.set_num_threads(int(threads))
    model = SentenceTransformer(name, device="cpu")
    texts = Path(path).read_text(encoding="utf-8").splitlines()
    model.encode(texts[:32])
    start = time.perf_counter()
    model.encode(texts)
    print(json.dumps({"seconds": time.perf_counter() - start}))


if __name__ == "__main__":
    main()
