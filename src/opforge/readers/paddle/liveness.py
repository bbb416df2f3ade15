"""Which operations the outputs need, and which variables a loop or a branch has to hand on."""

from collections.abc import Iterable, Sequence

from opforge.readers.paddle.program import CONTROL, MOVE, STATIC_RNN, WHILE, Operation

_KNOWN = frozenset(type for types in CONTROL.values() for type in types)


def needed(operations: Sequence[Operation], outputs: Iterable[str]) -> tuple[list[Operation], set[str]]:
    """The operations that `outputs` depend on, and the variables that those read before they write them.

    An operation with blocks is left with the outputs that something reads: `Out` after it, `Carried` in its next step.
    """
    live, kept = set(outputs), []
    for operation in reversed(operations):
        wanted = [name for name in operation.writes if name in live]
        # An unknown operator with blocks may change anything.
        if not wanted and (not operation.blocks or operation.type in _KNOWN):
            continue
        if operation.blocks:
            # It may not run its blocks, so what it writes stays live.
            operation = _with_needed_blocks(operation, wanted)
        else:
            if operation.type == MOVE:
                pairs = zip(operation.inputs[0], operation.outputs[0], strict=True)
                operation = operation._replace(inputs={0: [a for a, b in pairs if b in live]}, outputs={0: wanted})
            live.difference_update(operation.writes)
        live.update(operation.reads)
        kept.append(operation)
    return kept[::-1], live


def _with_needed_blocks(operation: Operation, wanted: list[str]) -> Operation:
    written, outer = set(operation.writes), set(operation.reads)
    again = written & outer if operation.type == WHILE else set()
    states = operation.attrs.get("states", ()) if operation.type == STATIC_RNN else ()
    blocks, reads = zip(*[needed(block, again.union(wanted, states)) for block in operation.blocks], strict=True)
    read = set().union(*reads) & outer
    # A block's own variables do not count as read: they are new in each step.
    carried = sorted(again & read)
    return operation._replace(
        inputs={**operation.inputs, "Read": sorted(read)},
        outputs={"Out": wanted, "Carried": carried},
        blocks=blocks,
    )
