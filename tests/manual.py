"""Running the examples of a Markdown page, as its reader would.

| Block | What happens |
| --- | --- |
| `python` | It runs. A `text` block right after it is its output, in which `...` stands for anything |
| `py` | It is a fragment, or needs a package that only `tests/published` has |
| `console` | Each line that starts with `$ ` runs, and the lines below it are its output |
| `c` that starts with `/* name.c */` | It is written to that file |

`python -m tests.manual PAGE...` runs pages in the current folder, such as those of a release.
"""

import contextlib
import doctest
import io
import linecache
import re
import shlex
import shutil
import subprocess
import sys
import traceback
import types
from pathlib import Path

import pytest

BLOCK = re.compile(r"^```(\w*)\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?", re.MULTILINE | re.DOTALL)


def run_page(page, python="python"):
    """`python` is the language of the blocks to run as Python."""
    script = types.ModuleType("__main__")
    # Dynamo finds a function's globals by the name of its module.
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "__main__", script)
        for number, (language, code, expected) in enumerate(BLOCK.findall(page.read_text("utf-8"))):
            if language == python:
                assert_printed(run_python(code, f"<{page} {number}>", vars(script)), expected)
            elif language == "console":
                for command, output in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", code, re.MULTILINE):
                    assert_printed(run_command(command), output)
            elif language == "c" and (name := re.match(r"/\* (\w+\.c) \*/", code)):
                Path(name[1]).write_text(code, "utf-8")


def run_python(code, name, namespace):
    # As a notebook keeps the source of each cell.
    linecache.cache[name] = (len(code), None, code.splitlines(True), name)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(compile(code, name, "exec"), namespace)
    return printed.getvalue()


def run_command(command):
    program, *arguments = shlex.split(command)
    if program != "opforge" and not shutil.which(program):
        pytest.skip(f"the rest of the page needs {program}")
    start = [sys.executable, "-m", "opforge"] if program == "opforge" else [program]
    result = subprocess.run([*start, *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def assert_printed(printed, expected):
    agrees = not expected or doctest.OutputChecker().check_output(expected, printed, doctest.ELLIPSIS)
    assert agrees, f"The page shows:\n{expected}\nThe example printed:\n{printed}"


if __name__ == "__main__":
    failed = []
    for argument in sys.argv[1:]:
        try:
            run_page(Path(argument))
        except Exception:
            traceback.print_exc()
            failed.append(argument)
    sys.exit(f"{len(failed)} failed: {failed}" if failed else 0)
