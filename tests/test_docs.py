"""The manual's examples run and print what it says they do, and its links and paths lead somewhere."""

import contextlib
import io
import re
import runpy
import tracemalloc
from pathlib import Path

import pytest

from examples import demo
from opforge.core import operator
from tests.manual import BLOCK, run_page

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "src" / "opforge"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


@pytest.fixture
def elsewhere(tmp_path, monkeypatch):
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests" / "data").symlink_to(ROOT / "tests" / "data")
    monkeypatch.chdir(tmp_path)
    registered = dict(operator._operators)
    yield
    operator._operators.clear()
    operator._operators.update(registered)


def prose_of(page):
    return BLOCK.sub("", page.read_text("utf-8"))


def links_of(page):
    """Each file that it links to, with the anchor."""
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page))
    return [((page.parent / (name or page.name)).resolve(), anchor) for name, anchor in links]


@each_page
def test_examples(page, elsewhere):
    run_page(page)


@each_page
def test_links(page):
    for target, anchor in links_of(page):
        assert target.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose_of(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_readme_links_to_every_page():
    assert not {page.resolve() for page in PAGES[1:]} - {target for target, _ in links_of(PAGES[0])}


@each_page
def test_source_paths(page):
    """A section that says "Files are in `folder/`" may give paths from that folder."""
    for section in prose_of(page).split("\n## "):
        folders = [SOURCE / name for name in re.findall(r"Files are in `(\S+)`", section)]
        for path in re.findall(r"`([\w/]+\.py|\w[\w/]*/)`", section):
            assert any((folder / path).exists() for folder in (ROOT, SOURCE.parent, SOURCE, *folders)), path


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
