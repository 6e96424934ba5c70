import re
from pathlib import Path

import pytest


def unindented(text):
    return [line for line in text.splitlines() if line and not line.startswith(" ")]


def blocks_of(page):
    pattern = r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?"
    return re.findall(pattern, page.read_text(), re.DOTALL | re.MULTILINE)


def pages():
    """Today's pages, and each release's whose programs differ from those."""
    root = Path(__file__).parents[2]
    for today in (root / "README.md", root / "docs/python.md"):
        seen = [[]]
        for page in [today, *root.glob(f"conformance/released/v*/manual/{today.name}")]:
            programs = [code for code, _ in blocks_of(page)]
            if page == today or programs not in seen:
                seen.append(programs)
                yield page.relative_to(root).as_posix()


@pytest.mark.parametrize("page", list(pages()))
def test_a_pages_python_runs_and_prints_what_the_page_shows(
    page, root, tmp_path, monkeypatch, capsys
):
    """The indented lines of a report depend on the processor, so they are not compared."""
    monkeypatch.chdir(tmp_path)
    blocks = blocks_of(root / page)
    assert blocks
    names = {}
    for code, shown in blocks:
        exec(code, names)  # noqa: S102
        printed = capsys.readouterr().out
        assert not shown or unindented(printed) == unindented(shown), printed


@pytest.mark.slow
def test_the_example_raises_its_reward(root, python):
    assert python(root / "python/examples/policy_gradient.py").count("equal bits") == 12
