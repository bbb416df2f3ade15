"""The frame of any Triton kernel's source."""

from collections.abc import Iterable, Sequence

BARRIER = "tl.debug_barrier()"


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def function(
    name: str, pointers: Sequence[str], numbers: Sequence[str], body: Iterable[str], unaligned: Sequence[str] = ()
) -> str:
    """No value of a number, and no address of an `unaligned` pointer, makes Triton compile the kernel again.

    A number may carry an annotation.
    """
    names = [number.partition(":")[0] for number in numbers]
    loose = f", do_not_specialize_on_alignment={list(unaligned)}" if unaligned else ""
    head = [f"@triton.jit(do_not_specialize={names}{loose})", f"def {name}({', '.join([*pointers, *numbers])}):"]
    return "\n".join([*head, *indented(body)]) + "\n"
