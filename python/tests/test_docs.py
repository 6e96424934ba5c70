import re

import pytest


def unindented(text):
    return [line for line in text.splitlines() if line and not line.startswith(" ")]


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_a_pages_python_runs_and_prints_what_the_page_shows(
    page, root, tmp_path, monkeypatch, capsys
):
    """The indented lines of a report depend on the processor, so they are not compared."""
    monkeypatch.chdir(tmp_path)
    pattern = r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?"
    blocks = re.findall(pattern, (root / page).read_text(), re.DOTALL | re.MULTILINE)
    assert blocks
    names = {}
    for code, shown in blocks:
        exec(code, names)  # noqa: S102
        printed = capsys.readouterr().out
        assert not shown or unindented(printed) == unindented(shown), printed


@pytest.mark.slow
def test_the_example_raises_its_reward(root, python):
    assert python(root / "python/examples/policy_gradient.py").count("equal bits") == 12
