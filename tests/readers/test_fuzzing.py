"""Whatever is done to a model's files, loading gives a graph or `ModelError`, quickly and in bounded memory.

For a longer run, set OPFORGE_FUZZ_ROUNDS. A failure names its seed and leaves the damaged model in its folder.
"""

import json
import os
import random
import shutil
import time
from pathlib import Path

import onnx.parser
import pytest

import opforge as of
from tests.readers.mutations import MESSAGE_CLASSES, mutated

DATA = Path(__file__).parents[1] / "data"
MODELS = sorted([*DATA.glob("models/*"), *DATA.glob("mindir/2.10/*")])
ROUNDS = int(os.environ.get("OPFORGE_FUZZ_ROUNDS", 20))
MAX_CPU_SECONDS = 5


def load_damaged(folder, outputs):
    try:
        graph = of.load(folder, outputs=outputs)
    except of.ModelError as error:
        assert str(folder) in str(error)
        assert str(error).isprintable()
        # These become a ModelError too, but each shows a check that is missing.
        assert not isinstance(error.__cause__, MemoryError | RecursionError | Warning), repr(error.__cause__)
        return "refused"
    assert all(line.isprintable() for line in repr(graph).splitlines())
    of.compile(graph)
    return "loaded"


@pytest.mark.parametrize("model", MODELS, ids=lambda path: path.name)
@pytest.mark.thorough(but_every=2)
def test_a_damaged_model_loads_or_is_refused(model, tmp_path):
    meta = model / "meta.json"
    outputs = json.loads(meta.read_text()).get("load_outputs") if meta.exists() else None
    fuzz(shutil.copytree(model, tmp_path / model.name, ignore=shutil.ignore_patterns(meta.name)), outputs, ROUNDS)


def test_damaged_onnx_branches_and_shape_arithmetic(tmp_path):
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 18]>
        net (float[B, 1, T] x, bool quiet) => (float[B, N] y)
        <float[2, 1, 3] w = {1, 2, 3, 4, 5, 6}, int64[1] zero = {0}, int64[1] one = {1}, int64[1] rest = {-1},
         int64[6] pads = {0, 0, 2, 0, 0, 1}, int64[3] repeats = {1, 2, 1}>
        {
            padded = Pad<mode="reflect">(x, pads)
            filtered = Conv<strides=[2], dilations=[1], group=1>(padded, w)
            chosen = If(quiet) <
                then_branch = a () => (float[] z) { z = MaxPool<kernel_shape=[2], strides=[2]>(filtered) },
                else_branch = b () => (float[] z) { z = Tile(filtered, repeats) }
            >
            sizes = Shape(chosen)
            rows = Slice(sizes, zero, one)
            shape = Concat<axis=0>(rows, rest)
            flat = Reshape(chosen, shape)
            fill = ConstantOfShape(one)
            y = Add(flat, fill)
        }
    """)
    fuzz_onnx(model, tmp_path / "branches", 10 * ROUNDS)


def test_damaged_onnx_loops_sequences_and_functions(tmp_path):
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 18, "own": 1]>
        net (float[T, B, 2] x, float[B, 2] h0, int64 limit) => (float[] y, float[] grown, float[] sums, float[] z)
        <int64 zero = {0}, int64 one = {1}, int64 two = {2}, bool yes = {1}, float ceiling = {9}>
        {
            sizes = Shape(x)
            steps = Gather(sizes, zero)
            empty = SequenceEmpty()
            count, h, kept = Loop(steps, yes, zero, h0, empty) <
                body = counted (int64 i, bool go, int64 t, float[B, 2] a, s) => (bool again, next, b, longer) {
                    x_t = Gather(x, t)
                    b = own.Cell<slope=0.5>(x_t, a)
                    longer = SequenceInsert(s, b)
                    next = Add(t, one)
                    again = Less(next, steps)
                }>
            y = ConcatFromSequence<axis=1, new_axis=1>(kept)
            chunks = SplitToSequence(x, two)
            grown, left, sums = Loop(limit, , h, chunks) <
                body = open (int64 j, bool on, float[B, N] c, parts) => (bool more, d, fewer, total) {
                    part = SequenceAt(parts, j)
                    fewer = SequenceErase(parts)
                    d = Concat<axis=1>(c, h)
                    total = ReduceSum<keepdims=0>(part)
                    more = Less(total, ceiling)
                }>
            last, all = Scan<num_scan_inputs=1, scan_input_directions=[1], scan_output_axes=[1],
                body = scanned (float[B, 2] e, float[B, 2] f) => (g, g) { g = own.Cell(e, f) }>(h0, x)
            z = Squeeze(all)
        }
        <domain: "own", opset_import: ["": 18]>
        Cell <slope> (x, h) => (y) { total = Add(x, h) y = LeakyRelu<alpha: float = @slope>(total) }
    """)
    fuzz_onnx(model, tmp_path / "loops", 8 * ROUNDS)


def test_damaged_onnx_images_and_signals(tmp_path):
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 19]>
        net (float[B, T, 1] x, int64[B] labels) => (float[] y, float[] z, float[] hot)
        <int64 size = {8}, int64 step = {2}, int64 bands = {3}, int64 rate = {100}, float low = {1}, float high = {40},
         float[4] scales = {1, 1, 2, 0.5}, int64[2] sizes = {6, 4}, float[2] off_on = {0, 1}>
        {
            window = HannWindow(size)
            frames = STFT(x, step, window, size)
            back = DFT<axis=2, inverse=1, onesided=1>(frames, size)
            small = Resize<mode="cubic", antialias=1, axes=[2, 3]>(back, , , sizes)
            blocks = SpaceToDepth<blocksize=2>(small)
            pixels = DepthToSpace<blocksize=2>(blocks)
            y = Resize(pixels, , scales)
            bank = MelWeightMatrix(bands, size, rate, low, high)
            z = Trilu(bank, step)
            hot = OneHot(labels, size, off_on)
        }
    """)
    fuzz_onnx(model, tmp_path / "signals", 4 * ROUNDS)


def fuzz_onnx(model, folder, rounds):
    folder.mkdir()
    onnx.save(model, folder / "model.onnx")
    fuzz(folder, None, rounds)


@pytest.mark.parametrize(
    "name", ["legacy_ragged_tagger", "legacy_ragged_recurrent", "legacy_arrays", "pir_arrays", "legacy_branches"]
)
def test_damaged_paddle_loops_and_ragged_programs(name, tmp_path):
    fuzz(shutil.copytree(DATA / "paddle" / name, tmp_path / name), None, ROUNDS)


def fuzz(folder, outputs, rounds):
    (program,) = (file for file in folder.iterdir() if file.suffix in (".json", *MESSAGE_CLASSES))
    targets = [program] * 9 + list(folder.glob("*.pdiparams"))
    assert load_damaged(folder, outputs) == "loaded"
    outcomes = set()
    for seed in range(rounds):
        generator = random.Random(f"{folder.name} {seed}")
        file = generator.choice(targets)
        original = file.read_bytes()
        file.write_bytes(mutated(original, file.suffix, generator))
        start = time.thread_time()
        try:
            outcomes.add(load_damaged(folder, outputs))
            assert time.thread_time() - start < MAX_CPU_SECONDS
        except Exception as error:
            error.add_note(f"seed {seed}, in {file}")
            raise
        file.write_bytes(original)
    assert "refused" in outcomes
