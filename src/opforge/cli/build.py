"""`opforge build`. The files are written aside and checked there, so a library that is wrong never lands."""

import functools
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from opforge import api
from opforge.backends.library import Library, library, obstacles, require_name
from opforge.backends.library.calling import Signature, in_library
from opforge.backends.library.header import FIRST_LINE
from opforge.backends.library.targets import Target
from opforge.checking import check
from opforge.checking.departures import departures
from opforge.checking.requests import Request
from opforge.cli import terminal
from opforge.cli.array_files import read_samples
from opforge.cli.chunking import Framed, framed
from opforge.cli.convert import checked, print_verdict
from opforge.cli.inspect import describe_values, print_values
from opforge.cli.int8 import compile_int8
from opforge.cli.models import open_model, require_no_overwrite
from opforge.compiler.frames.specializing import with_shapes
from opforge.core.dtypes import HALF
from opforge.core.errors import ArgumentError, ModelError, OpforgeError
from opforge.core.files import require_vacant, writing
from opforge.core.graph import Graph
from opforge.core.streams import state_pairs
from opforge.transforms.narrowing import computes_in, in_float32


def build_model(
    request: Request,
    folder: Path,
    name: str,
    target: Target,
    *,
    streaming: Sequence[str],
    states: Sequence[str],
    int8: bool | None,
    inputs: Sequence[str],
    settings: check.Settings | None,
    as_json: bool,
) -> None:
    require_name(name)
    header, code, shared = folder / f"{name}.h", folder / f"{name}.o", folder / f"lib{name}.so"
    if not _is_ours(header):
        require_vacant([header, code, shared], header)
    source = framed(request, streaming, states)
    graph = _buildable(source, int8)
    whole = source.whole(of_any_length=bool(inputs))
    model = open_model(whole)
    samples, sample_files = read_samples(model.graph, inputs)
    require_no_overwrite([header, code, shared], [*model.files, *sample_files])
    with terminal.working(f"Compiling for {target.triple}"):
        built = library(graph, source.states, name, target)
        object_code = built.object_code(target)
    verdict: dict[str, Any] = {"checked": False, "reason": "--no-check was given", "notes": []}
    with tempfile.TemporaryDirectory() as scratch:
        drafts = [Path(scratch, file.name) for file in (code, shared)]
        drafts[0].write_bytes(object_code)
        drafts = drafts[: 1 + _linked(target, *drafts)]
        if settings is not None:
            own = settings._replace(
                samples=samples, chunks=source.chunks, int8=bool(int8), target=_runner(built, graph, source.graph)
            )
            own = own._replace(chunk_length=source.length) if source.chunks else own
            verdict = checked(whole, model, drafts[-1] if target.runs_here else _stand_in(built, scratch), own, header)
            if not target.runs_here:
                ran = "the check ran the same loops and weights, compiled for this one"
                verdict["notes"].append(f"this processor cannot run code for {target.triple}, {target.cpu}, so {ran}")
        folder.mkdir(parents=True, exist_ok=True)
        with writing(header) as staged:
            staged.write_text(built.header, encoding="ascii")
            for draft in drafts:
                staged.with_name(draft.name).write_bytes(draft.read_bytes())
    if len(drafts) == 1:
        # It belongs to an earlier build, which the new header may not describe.
        shared.unlink(missing_ok=True)
    files = [str(file) for file in (header, code, shared)[: 1 + len(drafts)]]
    changes = departures(model)
    if computes_in(source.graph, HALF):
        changes.append("the library stores, takes and gives float32 where the source has 16-bit floats")
    if as_json:
        report = {"files": files, "target": target.triple, "cpu": target.cpu, "workspace": built.workspace.size}
        report |= {"states": source.states, "check": verdict, "changes": changes}
        terminal.print_json(report | describe_values(graph))
        return
    print_values(graph)
    terminal.say(f"Wrote {', '.join(files)} for {target.triple}, {target.cpu}")
    terminal.say(
        f"A workspace takes {built.workspace.size:,} bytes, and keeps {len(source.states)} of the inputs as states"
    )
    if len(drafts) == 1:
        terminal.say(f"No linker for {target.triple} is installed, so there is no {shared.name}", "yellow")
    print_verdict(verdict if settings else None, changes)


def _is_ours(header: Path) -> bool:
    return header.is_file() and header.read_bytes().startswith(FIRST_LINE.encode())


def _buildable(source: Framed, int8: bool | None) -> Graph:
    """The graph for one chunk, or one error with all that is in the way."""
    graph = in_float32(source.graph, HALF)
    graph = (compile_int8(graph) if int8 else api.compile(graph, stored_int8=int8 is None)).graph
    found = [f"the input {x.name!r} is {x.type}, so it needs a --shape" for x in source.open_inputs]
    if found:
        found += [cause for cause in obstacles(graph) if "shapes" not in cause]
    else:
        graph = with_shapes(graph, source.all_shapes(), bounds_loops=True)
        found = obstacles(graph)
        try:
            state_pairs(graph, source.states)
        except OpforgeError as error:
            found.append(str(error).removeprefix("stream: "))
    if found:
        raise ModelError(f"the model cannot be built: {'; '.join(found)}")
    return graph


def _linked(target: Target, code: Path, shared: Path) -> bool:
    if (command := target.link_command(str(code), str(shared), shared.name)) is None:
        return False
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        raise ArgumentError(f"{command[0]} could not link {shared.name}: {' '.join(done.stderr.split())}")
    return True


def _runner(built: Library, graph: Graph, source: Graph) -> check.Target:
    inputs, outputs = {x.name: x.dtype for x in graph.inputs}, [y.type for y in graph.outputs]
    signature = Signature(built.name, built.workspace, inputs, outputs, [y.dtype for y in source.outputs])
    return check.Target("the library", "llvmlite", functools.partial(in_library, signature))


def _stand_in(built: Library, folder: str) -> Path:
    (path := Path(folder, "for this processor.o")).write_bytes(built.object_code(Target.here()))
    return path
