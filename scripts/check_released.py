"""Check that what earlier releases left in conformance/released is still whole.

The stored files and the example programs match their checksums, the released pinned
hashes are unchanged, the C header keeps every released declaration, and every released
Rust block is a doctest. This needs no build and no git history.
"""

import hashlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
RELEASED = ROOT / "conformance/released"


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def changed_files() -> Iterator[str]:
    listed = set()
    for line in (RELEASED / "SHA256SUMS").read_text().splitlines():
        digest, name = line.split(maxsplit=1)
        path = ROOT / name
        listed.add(path)
        if not path.is_file() or sha256(path.read_bytes()) != digest:
            yield f"{name} has changed since its release; see CONTRIBUTING.md#releases"
    for path in sorted(RELEASED.glob("v*/**/*")):
        if path.is_file() and path not in listed:
            yield f"{path.relative_to(ROOT)} is not in SHA256SUMS"


def changed_pinned_hashes() -> Iterator[str]:
    name = "conformance/contract-v1.txt"
    lines = (ROOT / name).read_bytes().splitlines(keepends=True)
    for release in (RELEASED / "contract-lines.txt").read_text().splitlines():
        if release.startswith("#"):
            continue
        count, digest = release.split()
        if sha256(b"".join(lines[: int(count)])) != digest:
            yield f"the first {count} lines of {name} have changed; add only at its end"


def declarations(header: Path) -> Iterator[str]:
    """Each constant, function and field. A field's position fixes its offset."""
    code = re.sub(r"/\*.*?\*/", "", header.read_text(), flags=re.DOTALL)
    code = " ".join(code.split())
    yield from re.findall(r"ISOBIT_\w+ = \d+|ISOBIT_ERROR_SIZE \d+", code)
    yield from re.findall(r"typedef [^{;]*;|const IsobitPlugin \*.*?;", code)
    yield from re.findall(r"static inline .*?\)", code)
    for name, body in re.findall(r"typedef struct (\w+) \{(.*?)\}", code):
        for position, field in enumerate(body.split(";")[:-1]):
            yield f"{name}, field {position}:{field}"


def lost_declarations() -> Iterator[str]:
    current = set(declarations(ROOT / "engine/plugin/include/isobit_plugin.h"))
    for header in sorted(RELEASED.glob("v*/isobit_plugin.h")):
        for lost in sorted(set(declarations(header)) - current):
            yield f"isobit_plugin.h has lost a released declaration: {lost}"


def rust_blocks(page: Path) -> set[str]:
    text = page.read_text() if page.exists() else ""
    return set(re.findall(r"^```rust.*?\n(.*?)^```", text, re.DOTALL | re.MULTILINE))


def untested_pages() -> Iterator[str]:
    """A released page needs doctests of its own once today's page lacks one of its blocks."""
    doctests = (ROOT / "isobit/src/manual.rs").read_text()
    for page in sorted(RELEASED.glob("v*/manual/*.md")):
        name = page.relative_to(ROOT).as_posix()
        today = page.name if page.name == "README.md" else f"docs/{page.name}"
        tested = rust_blocks(ROOT / today) if f"../../{today}" in doctests else set()
        if rust_blocks(page) - tested and name not in doctests:
            yield f"{name} has Rust blocks that no doctest runs; include it in isobit/src/manual.rs"


def main() -> int:
    faults = [
        *changed_files(),
        *changed_pinned_hashes(),
        *lost_declarations(),
        *untested_pages(),
    ]
    print("\n".join(faults) or "the released files and declarations are unchanged")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
