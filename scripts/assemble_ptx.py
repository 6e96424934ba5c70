"""Assembles the CUDA backend's PTX with NVIDIA's ptxas, which needs no GPU.

Every kernel must assemble for each architecture without spilling, and the inner loop of
each tiled matmul must be mostly FFMA, fed by 128-bit loads. The int8 tile must use the
tensor cores' IMMA, and the int8 GEMV IDP, which is dp4a.

Usage: assemble_ptx.py ISOBIT FOLDER_OF_PTXAS_AND_NVDISASM
"""

import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ARCHITECTURES = [75, 80, 86, 89, 90, 100, 120]
LEAST_FFMA = 0.75
EXPORTS = [
    "--all --arch sm_80",
    "--model random:135m",
    "--model random:8b --arch sm_80",
    "--model random:8b:q4_k --arch sm_80",
    "--model random:8b:q4_k --activations int8 --arch sm_80",
    "--op matmul --shape 4096x4096 --shape 4096x4096",
]
INSTRUCTIONS = {"linear_int8_tiled": "IMMA", "linear_int8_gemv": "IDP"}


def run(*command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"{' '.join(map(str, command))}:\n{done.stdout}{done.stderr}")
    return done.stdout + done.stderr


def inner_loop(listing: str) -> list[str]:
    """The opcodes of the shortest loop that holds any FFMA."""
    opcodes: list[str] = []
    labels: dict[str, int] = {}
    loops = []
    for line in listing.splitlines():
        if label := re.match(r"(\.L\w+):", line):
            labels[label[1]] = len(opcodes)
        elif found := re.match(r"\s+/\*\w+\*/\s+(?:@!?\w+\s+)?([A-Z][\w.]*)", line):
            opcodes.append(found[1])
            target = re.search(r"BRA.*`\((\.L\w+)\)", line)
            if target and target[1] in labels:
                loops.append(opcodes[labels[target[1]] :])
    return min((loop for loop in loops if "FFMA" in loop), key=len)


def architectures(kernel: Path) -> list[str]:
    oldest = int(re.findall(r"\.target sm_(\d+)", kernel.read_text())[0])
    return [f"sm_{number}" for number in ARCHITECTURES if number >= oldest]


def check(tools: Path, kernel: Path, architecture: str) -> tuple[list[str], str]:
    """The kernel's faults, and a line about it if it is a tiled matmul."""
    name, cubin = f"{kernel.stem} on {architecture}", f"{kernel}.{architecture}"
    log = run(tools / "ptxas", "-v", f"-arch={architecture}", kernel, "-o", cubin)
    faults = []
    if " 0 bytes spill stores, 0 bytes spill loads" not in log:
        faults.append(f"{name} spills")
    instruction = INSTRUCTIONS.get(kernel.name.split("-")[0])
    if instruction and f" {instruction}" not in run(tools / "nvdisasm", cubin):
        faults.append(f"{name} has no {instruction}")
    if not kernel.name.startswith("matmul_tiled"):
        return faults, ""
    loop = inner_loop(run(tools / "nvdisasm", cubin))
    share = loop.count("FFMA") / len(loop)
    if share < LEAST_FFMA:
        faults.append(f"{name}: the inner loop is only {share:.1%} FFMA")
    for space in ["LDG", "LDS"]:
        loads = [opcode for opcode in loop if opcode.startswith(space)]
        if not loads or any(".128" not in load for load in loads):
            faults.append(f"{name}: the inner loop's loads are {sorted(set(loads))}")
    registers = re.findall(r"Used (\d+) registers", log)[0]
    return faults, f"{name}: {share:.1%} FFMA of {len(loop)}, {registers} registers"


def main() -> int:
    isobit, tools = sys.argv[1], Path(sys.argv[2])
    with tempfile.TemporaryDirectory() as folder:
        for number, export in enumerate(EXPORTS):
            run(isobit, "export", "ptx", *export.split(), "-o", f"{folder}/{number}")
        kernels = {path.name: path for path in sorted(Path(folder).rglob("*.ptx"))}
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            jobs = [
                pool.submit(check, tools, kernel, architecture)
                for kernel in kernels.values()
                for architecture in architectures(kernel)
            ]
            results = [job.result() for job in jobs]
    faults = [fault for found, _ in results for fault in found]
    for wanted in INSTRUCTIONS:
        if not any(name.startswith(wanted) for name in kernels):
            faults.append(f"no export has {wanted}")
    matmuls = [line for _, line in results if line]
    print(*matmuls, *faults, sep="\n")
    print(f"{len(kernels)} kernels, assembled {len(jobs)} times: {len(faults)} faults")
    return 1 if faults or not matmuls else 0


if __name__ == "__main__":
    sys.exit(main())
