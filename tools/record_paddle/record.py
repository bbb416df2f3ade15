"""Record the programs in tests/data/paddle with real Paddle, which is not a dependency of the project.

Run it once with Paddle 2.6.2, for legacy programs, and once with Paddle 3.3.1, for PIR:

    python tools/record_paddle/record.py [FAMILY ...]

The family `releases` is also recorded with 3.0.0, 3.1.0 and 3.2.0, and with 3.0.0 and 3.3.1 under
FLAGS_enable_pir_api=0, which makes them write legacy programs. `grid_ties` is also recorded with 3.1.0 and 3.2.0.
Those folders have the release in their names.

A family is one program with an output per case. Its `io.npz` holds `cases`, the names of those outputs, and
`RUN/in/NAME` and `RUN/out/POSITION` for two runs with different sizes. Ragged tensors are stored padded with 0, and a
ragged input has its `NAME_lengths` beside it.
"""

import shutil
import sys
from pathlib import Path

import numpy as np
import numpy.random  # Importing it after Paddle 2.6 can fail in zlib.
import paddle
from building import LEGACY, RELEASE
from families import FAMILIES
from networks import Speech

FOLDER = Path(__file__).parents[2] / "tests" / "data" / "paddle"
# The sizes that the letters in a declared shape take in each run.
RUNS = ({"B": 2, "T": 5, "H": 7, "W": 9}, {"B": 3, "T": 4, "H": 8, "W": 6})


class Inputs:
    """Declares a program's inputs, and draws their values."""

    def __init__(self):
        self.variables, self.feeds = [], [{} for _ in RUNS]
        self.random = np.random.default_rng(0)

    def __call__(self, *shape, dtype="float32", low=-4, high=4, values=None):
        name = f"x{len(self.variables)}"
        variable = paddle.static.data(name, [-1 if isinstance(size, str) else size for size in shape], dtype)
        variable.stop_gradient = not dtype.startswith("float")
        self.variables.append(variable)
        for run, (sizes, feed) in enumerate(zip(RUNS, self.feeds, strict=True)):
            drawn = self.random.uniform(low, high, [sizes.get(size, size) for size in shape])
            drawn = drawn if dtype.startswith("float") else np.floor(drawn)
            feed[name] = np.asarray(drawn if values is None else values[run], dtype)
        return variable

    def ragged(self, *shape, lengths, dtype="float32", low=-4, high=4):
        """An input with one level of LoD. `shape` is that of a step, and `lengths` has the rows of each run."""
        variable = paddle.static.data(f"x{len(self.variables)}", [-1, *shape], dtype, lod_level=1)
        self.variables.append(variable)
        for rows, feed in zip(lengths, self.feeds, strict=True):
            feed[variable.name] = tensor = paddle.base.core.LoDTensor()
            tensor.set(self.random.uniform(low, high, [sum(rows), *shape]).astype(dtype), paddle.CPUPlace())
            tensor.set_recursive_sequence_lengths([rows])
        return variable


def lengths_of(tensor):
    return [] if isinstance(tensor, np.ndarray) else tensor.recursive_sequence_lengths()


def padded(tensor):
    array = np.array(tensor)
    if not lengths_of(tensor):
        return array
    (lengths,) = lengths_of(tensor)
    result = np.zeros((len(lengths), max(lengths), *array.shape[1:]), array.dtype)
    result[np.arange(max(lengths)) < np.array(lengths)[:, None]] = array
    return result


def strip_call_stacks(path):
    """Each legacy operator carries a traceback with the paths of the machine that exported it."""
    program = paddle.base.core.ProgramDesc(path.read_bytes())
    for block in map(program.block, range(program.num_blocks())):
        for position in range(block.op_size()):
            block.op(position).remove_attr("op_callstack")
    path.write_bytes(program.serialize_to_string())


def new_folder(name):
    generation, usual = ("legacy", (2, 6)) if LEGACY else ("pir", (3, 3))
    folder = FOLDER / (f"{generation}_{name}" + ("" if usual == RELEASE else "_{}.{}".format(*RELEASE)))
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder


def record(name, build):
    folder = new_folder(name)
    paddle.seed(0)
    inputs, main, startup = Inputs(), paddle.static.Program(), paddle.static.Program()
    with paddle.static.program_guard(main, startup), paddle.utils.unique_name.guard():
        cases = dict(build(inputs))
    outputs, executor = list(cases.values()), paddle.static.Executor(paddle.CPUPlace())
    with paddle.static.scope_guard(paddle.static.Scope()):
        executor.run(startup)
        save(folder, main, inputs.variables, outputs, executor, fluid=name == "fluid")
        arrays = {"cases": np.array(list(cases))}
        for run, feed in enumerate(inputs.feeds):
            arrays |= {f"{run}/in/{key}": padded(tensor) for key, tensor in feed.items()}
            arrays |= {f"{run}/in/{key}_lengths": rows for key, tensor in feed.items() for rows in lengths_of(tensor)}
            # An executor keeps its tensor arrays from one run to the next.
            executor = paddle.static.Executor(paddle.CPUPlace())
            results = executor.run(main, feed=feed, fetch_list=outputs, return_numpy=not name.startswith("ragged"))
            arrays |= {f"{run}/out/{position}": padded(tensor) for position, tensor in enumerate(results)}
    np.savez_compressed(folder / "io.npz", **arrays)
    print(folder.name, len(cases), "cases")


def save(folder, main, inputs, outputs, executor, fluid):
    """Write the program as it is: `save_inference_model` would switch it to test mode and drop its gradients."""
    if LEGACY:
        program = main.clone()
        paddle.static.io.prepend_feed_ops(program, [variable.name for variable in inputs])
        paddle.static.io.append_fetch_ops(program, [variable.name for variable in outputs])
        path = folder / ("__model__" if fluid else "model.pdmodel")
        path.write_bytes(program.desc.serialize_to_string())
        strip_call_stacks(path)
        stored = [variable for variable in main.list_vars() if variable.persistable]
        paddle.static.io.save_vars(executor, str(folder), main, stored, filename=None if fluid else "model.pdiparams")
    else:
        mapping = paddle.pir.IrMapping()
        program = main.clone(mapping)
        with paddle.static.program_guard(program):
            for position, value in enumerate(outputs):
                paddle._pir_ops.fetch(mapping.look_up(value), f"fetch_name_{position}", position)
        # Before 3.2 the caller gave the format's version.
        version = (RELEASE[1] + 1,) if RELEASE < (3, 2) else ()
        paddle.base.core.serialize_pir_program(program, str(folder / "model.json"), *version)
        paddle.static.pir_io.save_vars_pir(str(folder), main, filename="model.pdiparams")


def record_exported():
    """A layer saved as users save theirs, which stores other parameters than a static program does."""
    folder = new_folder("exported")
    with paddle.base.dygraph.guard(), paddle.utils.unique_name.guard():
        paddle.seed(0)
        layer, arrays = Speech(), {"cases": np.array(["Speech"])}
        layer.eval()
        for run, sizes in enumerate(RUNS):
            x = np.random.default_rng(run).standard_normal((sizes["B"], sizes["W"], 5), np.float32)
            arrays |= {f"{run}/in/x": x, f"{run}/out/0": layer(paddle.to_tensor(x)).numpy()}
        signature = [paddle.static.InputSpec([None, None, 5], "float32", "x")]
        paddle.jit.save(paddle.jit.to_static(layer, signature, full_graph=True), str(folder / "model"))
    (folder / "model.pdiparams.info").unlink(missing_ok=True)
    if LEGACY:
        strip_call_stacks(folder / "model.pdmodel")
    np.savez_compressed(folder / "io.npz", **arrays)


if __name__ == "__main__":
    for family in sys.argv[1:] or ["exported", *FAMILIES]:
        if family == "exported":
            record_exported()
        else:
            paddle.enable_static()
            record(family, FAMILIES[family])
