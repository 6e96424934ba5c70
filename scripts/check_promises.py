"""Check that all that was released is still there, and all that is there is recorded.

It compares the library's rustdoc pages, the command's help and JSON, the C header and the
frozen files with the lists in compatibility/. docs/stability.md says what those promise.
Run `cargo doc --workspace --no-deps` and `cargo build` first.
"""

import argparse
import hashlib
import html
import json
import os
import re
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
LISTS = ROOT / "compatibility"
AUTO_TRAITS = re.compile(r"impl(<.*?>)? (Send|Sync) for ")
KEYED_BY_MACHINE = (".devices", ".options", ".parts")
TINY = "--model random:tiny"
JSON_COMMANDS = [
    f"generate hi {TINY} --max-tokens 2 --receipt r.json",
    "verify r.json",
    f"logits hi {TINY} -o x.npy",
    "op exp x.npy -o y.npy",
    f"train {TINY} --data {LISTS}/v1/training.jsonl --steps 1 -o tuned --stats s",
    "conform --backend cpu --isa scalar --op relu",
    f"diff {TINY}",
    f"bench {TINY} --prefill 4 --decode 2",
    "bench --op neg --shape 4",
    "energy",
    "devices",
]


def plain(markup: str) -> str:
    markup = re.sub(r'<a href="#" class="tooltip".*?</a>', "", markup)
    markup = re.sub(r"<summary.*?</summary>", "", markup).replace("<div", " <div")
    text = " ".join(html.unescape(re.sub(r"<[^>]*>", "", markup)).split())
    text = text.replace("#[non_exhaustive]", "#[non_exhaustive] ")
    return text.replace("( ", "(").replace(", )", ")").replace(", }", " }").rstrip(",")


def without_value(code: str) -> str:
    return re.sub(r"^(pub const [A-Z_0-9]+: .*?)( = .*|;)$", r"\1", code)


def members(page: str, start: str) -> Iterator[tuple[str, str]]:
    """The id and the signature of each member in the section that has this id."""
    section = page.partition(f'<h2 id="{start}"')[2]
    section = re.split(r'<h2 id="[\w-]+" class="[\w ]*section-header"', section)[0]
    pattern = r'<section id="([^"]+)".*?<h[34] class="code-header">(.*?)</h[34]>'
    for name, code in re.findall(pattern, section, re.DOTALL):
        yield name, plain(code)


def item(page: str) -> Iterator[str]:
    """What can grow without breaking a program has a line for each part.

    What cannot, such as an exhaustive enum or a trait's required methods, is one line.
    """
    found = re.search(r'<pre class="rust item-decl">(.*?)</pre>', page, re.DOTALL)
    if not found:
        return
    whole = plain(found[1])
    head = whole.partition(" {")[0]
    if whole.startswith("pub trait"):
        required = [code for _, code in members(page, "required-methods")]
        yield f"{head} {{ {'; '.join(required)} }}"
        yield from (code for _, code in members(page, "provided-methods"))
        foreign = members(page, "foreign-impls")
        yield from (code for name, code in foreign if name.startswith("impl-"))
        if "<b>not</b>" not in page.partition('<h2 id="dyn-compatibility"')[2]:
            yield "dyn compatible"
    elif whole.startswith("#[non_exhaustive]") or "/* private fields */" in whole:
        yield head.partition("(")[0].removeprefix("#[non_exhaustive] ")
        yield from (code for _, code in members(page, "variants"))
        fields = re.findall(r'<span id="[\w.]*field\..*?<code>(.*?)</code>', page)
        yield from map(plain, fields)
    else:
        yield without_value(whole)
    for name, code in members(page, "implementations"):
        if not name.startswith("impl-"):
            yield without_value(code)
    for name, code in members(page, "trait-implementations"):
        is_api = name.startswith(("impl-", "associatedtype."))
        if is_api and "StructuralPartialEq" not in code:
            yield code
    for _, code in members(page, "synthetic-implementations"):
        if AUTO_TRAITS.match(code):
            yield code


def library(target: Path) -> Iterator[str]:
    pages = target / "doc" / "isobit"
    # This list leaves out pages that an earlier build wrote.
    for link in re.findall(
        r'<li><a href="([\w/]+\.\w+\.html)', (pages / "all.html").read_text()
    ):
        path = re.sub(r"\w+\.(\w+)\.html", r"\1", link).replace("/", "::")
        lines = ["macro"] if "macro." in link else item((pages / link).read_text())
        yield from (f"{path}: {line}" for line in lines)
    manifest = tomllib.loads((ROOT / "isobit" / "Cargo.toml").read_text())
    yield from (f"feature {name}" for name in manifest["features"])
    yield from (f"feature {name} is on" for name in manifest["features"]["default"])


def json_fields(value: object, path: str) -> Iterator[str]:
    if isinstance(value, list):
        for each in value:
            yield from json_fields(each, f"{path}[]")
    elif isinstance(value, dict) and not path.endswith(KEYED_BY_MACHINE):
        for key, each in value.items():
            yield f"{path}.{key}"
            yield from json_fields(each, f"{path}.{key}")


def flags(name: str, text: str) -> Iterator[str]:
    """The usage line shows what is required."""
    yield from re.findall(r"^Usage: isobit (.*)", text, re.MULTILINE)
    pattern = r"^ +((?:-\w, )?--[\w-]+(?: \[?<.*?>\]?)?|[<\[][\w.]+[>\]])(.*)"
    for option, rest in re.findall(pattern, text, re.MULTILINE):
        yield " ".join([name, option, *re.findall(r"\[default: \S+\]", rest)])
        for choices in re.findall(r"\[possible values: (.*?)\]", rest):
            yield from (f"{name} {option} = {one}" for one in choices.split(", "))


def ops(table: str) -> Iterator[str]:
    """Kernels rely on an op's whole signature, and backends on the set of primitives."""
    rows = [row.replace("`", "").split("|")[1:5] for row in table.splitlines()[2:]]
    for name, inputs, attributes, kind in (map(str.strip, row) for row in rows):
        yield f"op {name}: {kind}, inputs: {inputs}, attributes: {attributes or 'none'}"
    yield "primitives: " + " ".join(row[0].strip() for row in rows if "prim" in row[3])


def command_line(target: Path) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:

        def run(line: str) -> str:
            return subprocess.check_output(
                [str(target / "debug" / "isobit"), *line.split()],
                cwd=folder,
                env={**os.environ, "ISOBIT_POWERCAP": folder},
                text=True,
                stderr=subprocess.DEVNULL,
            )

        commands = run("--help").split("Commands:")[1].split("\n\n")[0]
        for name in re.findall(r"^  (?!help)(\w+)", commands, re.MULTILINE):
            yield from flags(name, run(f"{name} -h"))
        for line in JSON_COMMANDS:
            result = json.loads(run(f"{line} --json"))
            yield from json_fields(result, f"{line.split()[0]} --json: ")
        stats = json.loads(Path(folder, "s").read_text())
        yield from json_fields(stats, "train --stats: ")
        yield from ops(run("devices --ops"))


def header(path: Path) -> Iterator[str]:
    """Each number, function type and field. A field's place fixes its offset."""
    code = re.sub(r"/\*.*?\*/", "", path.read_text(), flags=re.DOTALL)
    code = " ".join(code.split())
    yield from re.findall(r"ISOBIT_\w+ = \d+|ISOBIT_ERROR_SIZE \d+", code)
    yield from re.findall(r"typedef [^{;]*;|const IsobitPlugin \*.*?;", code)
    yield from re.findall(r"static inline .*?\)", code)
    for name, body in re.findall(r"typedef struct (\w+) \{(.*?)\}", code):
        fields = enumerate(body.split(";")[:-1])
        yield from (f"{name}, field {place}:{field}" for place, field in fields)


def c_abi() -> Iterator[str]:
    today = set(header(ROOT / "plugin" / "include" / "isobit_plugin.h"))
    for released in LISTS.glob("v*/isobit_plugin.h"):
        gone = sorted(set(header(released)) - today)
        yield from (f"isobit_plugin.h: released, and now gone: {x}" for x in gone)


def compare(path: Path, found: set[str], record: bool) -> Iterator[str]:
    recorded = set(path.read_text().splitlines())
    yield from (
        f"{path.name}: released, and now gone: {x}" for x in sorted(recorded - found)
    )
    if record:
        path.write_text("".join(f"{line}\n" for line in sorted(recorded | found)))
    else:
        new = sorted(found - recorded)
        yield from (f"{path.name}: new; hide it, or --record it: {x}" for x in new)


def frozen() -> Iterator[str]:
    for line in (LISTS / "frozen.txt").read_text().splitlines():
        if line.startswith("#"):
            continue
        digest, size, name = line.split(" ", 2)
        start = (
            (ROOT / name).read_bytes()[: int(size)] if (ROOT / name).exists() else b""
        )
        if hashlib.sha256(start).hexdigest() != digest:
            yield f"frozen.txt: {name} has changed since its release"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--record", action="store_true", help="add what is new to the lists"
    )
    parser.add_argument(
        "--target", type=Path, default=ROOT / "target", help="cargo's folder"
    )
    options = parser.parse_args()
    target = options.target.resolve()
    faults = [
        *compare(LISTS / "library.txt", set(library(target)), options.record),
        *compare(LISTS / "command-line.txt", set(command_line(target)), options.record),
        *c_abi(),
        *frozen(),
    ]
    print("\n".join(faults) or "every promise is kept")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
