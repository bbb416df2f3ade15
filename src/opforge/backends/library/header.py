"""A library's C header. The model's own names appear only as quoted text in comments."""

import json
import re
from collections.abc import Sequence

from opforge.backends.library.entries import Code, Workspace
from opforge.backends.library.targets import Target
from opforge.core.dtypes import name_of
from opforge.core.graph import Graph, Value
from opforge.core.types import format_shape

FIRST_LINE = "/* Written by opforge build. */"
_C_TYPES = {"float32": "float", "float64": "double", "bool": "uint8_t, 0 or 1"}

_TEXT = """{first_line}
#ifndef {NAME}_H
#define {NAME}_H

#include <stddef.h>

#ifdef __cplusplus
extern "C" {{
#endif

/* For {triple}, {cpu}. Link {name}.o or lib{name}.so, and -lm.
 * The functions allocate nothing and start no thread. Each workspace is one stream, for one thread at a time.
 */

#define {NAME}_WORKSPACE_SIZE {size}

/* Arrays are contiguous, with the last axis innermost. An output may be the memory of an input. */
{values}

/* What {name}_run returns. After any code but 0 the outputs hold nothing, and the states are as they were. */
{codes}

/* The bytes of a workspace, which the caller provides, aligned to 64. */
size_t {name}_workspace_size(void);

/* Call it before the first run, and to start a new stream. It sets the states to zeros. */
void {name}_reset(void *workspace);

int {name}_run(const void *const *inputs, void *const *outputs, void *workspace);

#ifdef __cplusplus
}}
#endif

#endif
"""


def header_text(name: str, graph: Graph, workspace: Workspace, problems: Sequence[str | None], target: Target) -> str:
    prefix, values = name.upper(), []
    for role, own, places in (("INPUT", graph.inputs, workspace.inputs), ("OUTPUT", graph.outputs, workspace.outputs)):
        shown = [(x, place) for x, place in zip(own, places, strict=True) if place.position is not None]
        values.append(f"#define {prefix}_{role}S {len(shown)}")
        for x, place in shown:
            count = place.size // x.dtype.itemsize
            values.append(f"#define {prefix}_{role}_{place.position}_ELEMENTS {count} /* {_described(x)} */")
    states = [x for x, place in zip(graph.inputs, workspace.inputs, strict=True) if place.position is None]
    values += [f"/* The workspace keeps the state {_described(x)} */" for x in states]
    lacking = (
        f"The processor lacks instructions of {target.cpu}. Build with --cpu x86-64" if target.level > 1 else "Never"
    )
    meanings = {
        "OK": "",
        "NOT_RESET": f"The workspace has not been through {name}_reset",
        "UNSUPPORTED_PROCESSOR": lacking,
    }
    codes = [
        f"#define {prefix}_{key} {Code[key].value}" + f" /* {text} */" * bool(text) for key, text in meanings.items()
    ]
    for code, problem in enumerate(problems, Code.FIRST_PROBLEM):
        codes.append(
            f"#define {prefix}_BAD_DATA_{code} {code} /* {_quoted(problem or 'an index is outside its axis')} */"
        )
    return _TEXT.format(
        first_line=FIRST_LINE,
        name=name,
        NAME=prefix,
        triple=target.triple,
        cpu=target.cpu,
        size=workspace.size,
        values="\n".join(values),
        codes="\n".join(codes),
    )


def _described(x: Value) -> str:
    dtype = name_of(x.dtype)
    return f"{_quoted(x.name)}: {_C_TYPES.get(dtype, f'{dtype}_t')} {format_shape(x.shape)}"


def _quoted(text: str) -> str:
    """As JSON on one line of ASCII, in which nothing opens or ends a comment, or forms a trigraph."""
    return re.sub(r"[*?]", lambda found: f"\\u{ord(found[0]):04x}", json.dumps(text))
