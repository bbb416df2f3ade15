"""The manual's Python examples run, and print what the manual says they do."""

import contextlib
import io
import linecache
import re
import runpy
import sys
import tracemalloc
import types
from pathlib import Path

import pytest

from examples import demo
from opforge.core import operator

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
# A `text` block right after an example is its output.
EXAMPLE = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?", re.MULTILINE | re.DOTALL)


@pytest.fixture
def elsewhere(tmp_path, monkeypatch):
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests" / "data").symlink_to(ROOT / "tests" / "data")
    monkeypatch.chdir(tmp_path)
    registered = dict(operator._operators)
    yield
    operator._operators.clear()
    operator._operators.update(registered)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page, elsewhere, monkeypatch):
    # Dynamo finds a function's globals by the name of its module.
    monkeypatch.setitem(sys.modules, "__main__", script := types.ModuleType("__main__"))
    text, namespace = page.read_text(encoding="utf-8"), vars(script)
    for number, (code, expected) in enumerate(EXAMPLE.findall(text)):
        # As a notebook keeps the source of each cell.
        name = f"<{page.name} {number}>"
        monkeypatch.setitem(linecache.cache, name, (len(code), None, code.splitlines(True), name))
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile(code, name, "exec"), namespace)
        assert not expected or printed.getvalue() == expected


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", EXAMPLE.sub("", page.read_text("utf-8"))):
        target = page.parent / (name or page.name)
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_demo(elsewhere, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["demo.py"])
    runpy.run_path(demo.__file__, run_name="__main__")
    output = capsys.readouterr().out
    assert all(name in output for name in ("reverse_sequence", "cross", "reshape", "gru", "lstm", "own cell"))


@pytest.fixture
def demo_output(tmp_path, monkeypatch):
    """What the demo prints for a file, in some encoding. It checks its results, but does not time them."""

    def run(content, encoding):
        (tmp_path / "my text.txt").write_bytes(content)
        monkeypatch.setattr("sys.argv", ["demo.py", str(tmp_path / "my text.txt")])
        monkeypatch.setattr(demo, "microseconds", lambda call: 1.0)
        with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), encoding, write_through=True)) as printed:
            demo.main()
        return printed.buffer.getvalue().decode(encoding)

    return run


def test_demo_shows_control_characters_and_markup_as_text(demo_output):
    output = demo_output(b"\xef\xbb\xbfone\r\n\r\n\x1b[31m[bold]caf\xc3\xa9\r\n", "utf-8")
    assert "\x1b[31m" not in output and "[bold]café" in output and "own cell" in output


def test_demo_under_an_ascii_locale(demo_output):
    assert r"\u672c\u65e5 \xe9fac" in demo_output("café 日本\n".encode(), "ascii")


@pytest.mark.parametrize(
    ("start", "count"), [(b"line\n" * 30_000, 20_000), (b"one endless line", 1)], ids=["many", "one"]
)
def test_demo_reads_only_the_start_of_a_large_file(start, count, tmp_path):
    with (tmp_path / "text").open("wb") as file:
        file.write(start)
        file.truncate(1 << 28)
    tracemalloc.start()
    try:
        assert len(demo.read_lines(tmp_path / "text")) == count
        assert tracemalloc.get_traced_memory()[1] < 1 << 26
    finally:
        tracemalloc.stop()
