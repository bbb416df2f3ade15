"""`scan` and `while_loop`, and `loop`, the general form that model files use.

Arrays whose values can be seen run as a Python loop. Otherwise the body is traced, and the loop is one node: in a
graph, or as JAX's own loop. A node's inputs are the carry, the sequences, then what the body closes over.
"""

from opforge.ops.loops.bodies import LoopBody
from opforge.ops.loops.carrying import Carried, as_pair, scan_operands
from opforge.ops.loops.general import LOOP, loop, loop_by_calls, loop_by_replay
from opforge.ops.loops.repeating import WHILE_LOOP, while_by_calls, while_by_replay, while_loop, while_operands
from opforge.ops.loops.scanning import SCAN, run_scan, scan, scan_by_calls, scan_by_replay
from opforge.ops.loops.timed import TIME_LOOP, time_loop

__all__ = [
    "LOOP",
    "SCAN",
    "TIME_LOOP",
    "WHILE_LOOP",
    "Carried",
    "LoopBody",
    "as_pair",
    "loop",
    "loop_by_calls",
    "loop_by_replay",
    "run_scan",
    "scan",
    "scan_by_calls",
    "scan_by_replay",
    "scan_operands",
    "time_loop",
    "while_by_calls",
    "while_by_replay",
    "while_loop",
    "while_operands",
]
