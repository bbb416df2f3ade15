"""Triton source for the start of a pass: one launch in place of all its casts, copies, fills and checks."""

from opforge.compiler.staged.memory import ALIGNMENT
from opforge.compiler.staged.program import Program
from opforge.compiler.triton.staged.source import Tables
from opforge.compiler.triton.text import function

# The elements that a program copies in one turn.
START_BLOCK = 2048


def start_source(program: Program, *, backward: bool, weight_parts: int) -> tuple[str, int]:
    """`run_start`, and its number of jobs, each of which has a row of programs.

    The sequences are `x`, then `y` or `dy`. Each has a number of lines, which is 0 if it is used where it lies.
    Sequences and states come with their strides, and are zeros unless they are `given`. Each weight is joined from so
    many `weight_parts`, or with none is used where it lies.
    """
    pitch, pointers, numbers = Tables(program).pitches["state"], ["SAVED"], ["B", "T", "D", "inner", "teams"]
    jobs = [f"{'require' if backward else 'mark'}_saved(SAVED)"]

    def copy(name: str, target: str, lines: str, sizes: str, pitch: int, width: int) -> None:
        own = [f"{name}_{part}" for part in ("given", "stride0", "stride1", "stride2")]
        pointers.append(f"GIVEN_{name.upper()}")
        numbers.extend(own)
        jobs.append(
            f"copy_lines({target}, {pointers[-1]}, {', '.join(own)}, {lines}, {sizes}, {pitch}, {width}, {START_BLOCK})"
        )

    pointers += ["FLAGS", "LENGTHS", "GIVEN_LENGTHS", "STATES", "X", "Y"]
    numbers += ["lengths_stride", "x_lines", "y_lines"]
    jobs.append(f"clear_flags(FLAGS, 1 + teams, {ALIGNMENT})")
    jobs.append(f"take_lengths(LENGTHS, GIVEN_LENGTHS, lengths_stride, B, T, {START_BLOCK})")
    copy("x", "X", "x_lines", "x_lines // inner, inner, 1", program.x.width, program.x.width)
    # A line of it is one direction of a step.
    copy("y", "Y", "y_lines", "y_lines // inner // D, inner, D", program.y.width, program.y.width)
    for k, (spot, width) in enumerate(program.states):
        # Both tables, since a row starts from either.
        copy(f"state{k}", f"STATES + {spot.offset}", "2 * D * B", "D, B, 1", pitch, width)
    for k, size in enumerate(program.weight_sizes if weight_parts else ()):
        pointers.append(f"W{k}")
        for part in range(weight_parts):
            pointers.append(f"GIVEN_W{k}_{part}")
            jobs.append(f"copy_flat(W{k} + {part * size}, {pointers[-1]}, {size}, {START_BLOCK})")
    body = [line for k, job in enumerate(jobs) for line in (f"if tl.program_id(1) == {k}:", f"    {job}")]
    return function("run_start", pointers, [f"{name}: tl.int64" for name in numbers], body), len(jobs)
