"""`opforge build`, with its libraries called from C, and `opforge warmup MODEL`."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import opforge as of
from opforge import ops
from opforge.backends import library
from opforge.backends.library.targets import Target
from opforge.kernels.cpu.runtime import launch
from opforge.torch import Recurrent
from tests.frames.models import TABLE, signal, step, step_graph, whole, whole_graph

needs_compiler = pytest.mark.skipif(not (shutil.which("cc") and Target.of().runs_here), reason="needs a C compiler")
STATE = "--state", "h=output_1"
# Chunks come from standard input, with a token before each, and results go to standard output.
CALLER = """
#include <stdio.h>
#include <stdint.h>
#include "net.h"
static _Alignas(64) char workspace[NET_WORKSPACE_SIZE];
int main(void) {
    int64_t token;
    float both[NET_INPUT_0_ELEMENTS + NET_OUTPUT_0_ELEMENTS];
    const void *inputs[] = {both, &token};
    void *outputs[] = {both};
    if (net_workspace_size() != sizeof workspace || net_run(inputs, outputs, workspace) != NET_NOT_RESET) return 1;
    net_reset(workspace);
    while (fread(&token, 8, 1, stdin) && fread(both, 4, NET_INPUT_0_ELEMENTS, stdin)) {
        if (token == -99) net_reset(workspace), token = 0;
        int code = net_run(inputs, outputs, workspace);
        if (code) fprintf(stderr, "%d", code);
        else fwrite(both, 4, NET_OUTPUT_0_ELEMENTS, stdout);
    }
    return 0;
}
"""


def from_c(chunks, tokens, linked=("out/net.o",)):
    Path("caller.c").write_text(CALLER)
    flags = ["-std=c11", "-Wall", "-Werror", "-trigraphs", "-Iout"]
    subprocess.run(["cc", *flags, "caller.c", *linked, "-lm", "-o", "caller"], check=True)
    data = b"".join(np.int64(token).tobytes() + x.tobytes() for x, token in zip(chunks, tokens, strict=True))
    done = subprocess.run(["./caller"], input=data, capture_output=True, check=True, env={"LD_LIBRARY_PATH": "out"})
    return np.frombuffer(done.stdout, np.float32), done.stderr.decode()


@needs_compiler
@pytest.mark.parametrize("cpu", ["x86-64", "native"] if Target.of().is_x86 else ["native"])
def test_a_c_program_carries_the_states_through_bad_data_and_resets(cpu, opforge):
    of.save(step_graph("B", "T"), "step.onnx")
    report = opforge("build", "step.onnx", "out", *STATE, "--shape", "x=1,3,4", "--cpu", cpu, "--json").json
    assert report["check"]["checked"] and report["files"] == ["out/net.h", "out/net.o", "out/libnet.so"]
    chunks, zeros = signal(4, 1, 3, 4), np.zeros((1, 1, 8), np.float32)
    first, h = step(chunks[0], 1, zeros)
    expected = first, step(chunks[2], 4, h)[0], step(chunks[3], 0, zeros)[0]
    for linked in (["out/net.o"], ["-Lout", "-lnet"]):
        found, codes = from_c(chunks, [1, len(TABLE), 4, -99], linked)
        np.testing.assert_allclose(found, np.ravel(expected), atol=1e-5)
        assert f'#define NET_BAD_DATA_{codes} {codes} /* "an index is outside' in Path("out/net.h").read_text()


@needs_compiler
@pytest.mark.parametrize("length", [None, 4])
def test_a_whole_signals_model_is_built_for_chunks(length, opforge):
    of.save(whole_graph(), "whole.onnx")
    report = opforge(
        "build", "whole.onnx", "out", "--streaming", "x=2", "--shape", f"x=1,4,{length or '_'}", "--json"
    ).json
    assert report["check"]["checked"] and len(report["states"]) == 2
    x = signal(1, 4, 12)
    chunks = np.split(x, 12 // (length or 1), 2)
    np.testing.assert_allclose(from_c(chunks, [0] * len(chunks))[0], whole(x).ravel(), atol=1e-5)


@needs_compiler
def test_two_libraries_link_together_and_need_only_the_c_library(opforge):
    of.save(step_graph(), "step.onnx")
    for name in ("net", "other"):
        assert opforge("build", "step.onnx", "out", *STATE, "--name", name, "--no-check").status == 0
    from_c([], [], ["out/net.o", "out/other.o"])
    symbols = subprocess.run(["nm", "-g", "out/net.o"], capture_output=True, text=True, check=True).stdout
    names = {line.split()[-1] for line in symbols.splitlines()} - {"memcpy", "memset", "sinf", "_GLOBAL_OFFSET_TABLE_"}
    assert names == {"net_reset", "net_run", "net_workspace_size"}


@needs_compiler
def test_names_stay_text_in_the_header(opforge):
    of.save(step_graph(), "step.onnx")
    model, name = onnx.load("step.onnx"), 'x */ #error "no"\n/* ??/ \\ é\x1b'
    for node in model.graph.node:
        node.input[:] = [name if own == "x" else own for own in node.input]
    model.graph.input[0].name = name
    onnx.save(model, "step.onnx")
    assert opforge("build", "step.onnx", "out", *STATE).status == 0
    assert len(from_c(signal(1, 1, 3, 4), [0])[0]) == 24


class Minimal(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.new = torch.nn.Linear(4 + 96, 96), torch.nn.Linear(4 + 96, 96)

    def forward(self, x, h):
        gate = self.gate(torch.cat([x, h], 1)).sigmoid()
        return h + gate * (self.new(torch.cat([x, gate * h], 1)).tanh() - h)


@needs_compiler
@pytest.mark.filterwarnings("ignore")
def test_a_cell_of_ones_own_is_built_in_floats_and_in_int8(opforge):
    torch.manual_seed(0)
    layer, x = Recurrent(Minimal()).eval(), signal(12, 1, 4)
    arguments = torch.tensor(x), torch.zeros(1, 1, 96)
    torch.onnx.export(layer, arguments, "cell.onnx", dynamic_shapes=({0: "T"}, None), verbose=False)
    graph, expected, sizes = of.load("cell.onnx"), layer(*arguments)[0].detach().numpy().ravel(), []
    state = f"{graph.inputs[1].name}={graph.outputs[1].name}"
    for options, tolerance in (((), 1e-5), (("--int8",), 1e-2)):
        result = opforge(
            "build", "cell.onnx", "out", "--state", state, "--shape", f"{graph.inputs[0].name}=4,1,4", *options
        )
        assert result.status == 0 and "Checked in the library" in result.out, result
        np.testing.assert_allclose(from_c(np.split(x, 3), [0] * 3)[0], expected, atol=tolerance)
        sizes.append(Path("out/net.o").stat().st_size)
    assert sizes[1] < sizes[0] / 2


def test_another_processors_build_is_checked_by_a_stand_in_and_leaves_no_stale_library(opforge, monkeypatch):
    of.save(step_graph(), "step.onnx")
    assert opforge("build", "step.onnx", "out", *STATE, "--no-check").status == 0
    monkeypatch.setattr(shutil, "which", lambda name: None)
    other, number = ("aarch64-linux-gnu", 183) if Target.of().is_x86 else ("x86_64-linux-gnu", 62)
    result = opforge("build", "step.onnx", "out", *STATE, "--target", other)
    assert "Checked in the library" in result.out and "No linker" in result.out and "cannot run code" in result.out
    assert sorted(os.listdir("out")) == ["net.h", "net.o"] and Path("out/net.o").read_bytes()[18] == number


def test_a_wrong_library_is_not_written(opforge, monkeypatch):
    of.save(step_graph(), "step.onnx")

    def spoiled(*arguments):
        built = library.library(*arguments)
        return built._replace(weights=(np.frombuffer(built.weights, np.float32) * np.float32(1.01)).tobytes())

    monkeypatch.setattr("opforge.cli.build.library", spoiled)
    opforge("build", "step.onnx", "out", *STATE).assert_fails("is off by", "nothing was written")
    assert not Path("out").exists()


@needs_compiler
def test_a_model_in_float16_takes_and_gives_floats(opforge):
    w = signal(4, 6).astype(np.float16)

    def function(x, h):
        h = ops.tanh(x @ w + h)
        return ops.top_k(h, 3)[0], h

    of.save(of.trace(function, *[of.TensorType("float16", (1, size)) for size in (4, 6)]), "half.onnx")
    report = opforge("build", "half.onnx", "out", *STATE, "--json").json
    assert report["check"]["checked"] and "float32" in report["changes"][-1]
    chunks = signal(2, 1, 4)
    first, h = function(chunks[0], np.zeros((1, 6), np.float32))
    np.testing.assert_allclose(from_c(chunks, [0, 0])[0], np.ravel([first, function(chunks[1], h)[0]]), atol=1e-5)


class Breaking(torch.nn.Module):
    def forward(self, x):
        for index in range(5):
            x = x * 2 + index / 64
            if bool(x.max() > 8):
                break
        return x


class Guarded(torch.nn.Module):
    def forward(self, x):
        index = 0
        while index < x.size(0) + 2 and bool(x.max() < 8):
            x, index = x * 2 + index / 64, index + 1
        return x


@needs_compiler
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("model", [Breaking(), Guarded()])
@pytest.mark.torchscript
def test_a_loop_with_a_limit_ends_where_the_data_says(model, opforge):
    axes = {"input_names": ["x"], "dynamic_axes": {"x": {0: "N"}}}
    torch.onnx.export(torch.jit.script(model), (torch.ones(3),), "loop.onnx", dynamo=False, **axes)
    assert opforge("build", "loop.onnx", "out", "--shape", "x=3", "--json").json["check"]["checked"]
    chunks = np.float32([[9, 1, 1], [1, 2, 3], [0.01, 0, 0]])
    expected = [model(torch.tensor(x)).numpy() for x in chunks]
    np.testing.assert_allclose(from_c(chunks, [0] * 3)[0], np.ravel(expected), 1e-6)


def test_one_error_lists_every_obstacle(opforge):
    def function(x, y):
        return ops.while_loop(lambda x: x.sum() < 9, lambda x: x + 1, x), ops.nonzero(x)[0] + 1, y + 1

    of.save(of.trace(function, of.TensorType("float32", (5,)), of.TensorType("float32", ("N",))), "odd.onnx")
    opforge("build", "odd.onnx", "out").assert_fails(
        "number of its steps", "nonzero", "'y' is float32[N], so it needs a --shape"
    )


@pytest.mark.parametrize(
    ("options", "fragment"),
    [
        (("--name", "a-b"), "--name must be"),
        (("--target", "wasm32-wasi"), "--target must be"),
        (("--cpu", "quick"), "--cpu must be"),
        (("--state", "h=missing"), "write INPUT=OUTPUT"),
        (("--state", "x=output_1"), "cannot feed"),
        ((*STATE, *STATE), "only one state"),
        (("--streaming", "x=7"), "axis"),
    ],
)
def test_bad_options(options, fragment, opforge):
    of.save(step_graph(), "step.onnx")
    opforge("build", "step.onnx", "out", *options).assert_fails(fragment)
    assert not Path("out").exists()


def test_files_of_ones_own_are_not_replaced(opforge):
    of.save(step_graph(), "step.onnx")
    Path("net.h").write_text("mine")
    opforge("build", "step.onnx", ".").assert_fails("net.h", "move it")
    assert Path("net.h").read_text() == "mine"


def test_warmup_stores_what_a_stream_of_the_model_needs(opforge, tmp_path):
    of.save(step_graph("B", "T"), "step.onnx")
    environment = os.environ | {"OPFORGE_CACHE_DIR": str(tmp_path / "cache")}
    serve = "import opforge as of; of.compile(of.load('step.onnx')).stream({'h': 'output_1'})"
    stored = []
    for command in (["-m", "opforge", "warmup", "step.onnx", *STATE, "--shape", "x=1,3,4"], ["-c", serve]):
        subprocess.run([sys.executable, *command], check=True, env=environment, capture_output=True)
        stored.append(os.listdir("cache"))
    assert stored[0] == stored[1]
    assert sorted(name.split("-")[0] for name in stored[0]) == ["bindings", "frame", "shapes"]


@pytest.mark.parametrize(
    ("options", "serve"),
    [
        (STATE, lambda program, x: program.stream({"h": "output_1"})(x[:, :1])),
        (("--shape", "x=1,3,4"), lambda program, x: [program(x, x[0, :1]) for _ in range(5)]),
    ],
)
def test_warmup_serves_a_stream_of_open_shapes_and_plain_calls(options, serve, opforge, monkeypatch, tmp_path):
    def function(x, h):
        h = ops.tanh(ops.sum(ops.sin(x) * 2 + x, 1) + h)
        return ops.reverse_sequence(x * h[:, None], [1], seq_axis=1, batch_axis=0), h

    of.save(of.trace(function, of.TensorType("float32", (1, "T", 4)), of.TensorType("float32", (1, 4))), "m.onnx")
    monkeypatch.setenv("OPFORGE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(launch, "_kernels", {})
    assert opforge("warmup", "m.onnx", *options).status == 0
    loaded = launch.count_loaded()
    serve(of.compile(of.load("m.onnx")), signal(1, 3, 4))
    assert launch.count_loaded() == loaded > 0


def test_warmup_runs_a_model_with_open_shapes(opforge, monkeypatch):
    of.save(step_graph("B", "T"), "step.onnx")
    assert "add --shape for 'x'" in opforge("warmup", "step.onnx", *STATE).out
    opforge("warmup", "--int8").assert_fails("MODEL", status=2)
    monkeypatch.setenv("OPFORGE_CACHE_DIR", "step.onnx")
    opforge("warmup", "step.onnx").assert_fails("cannot store kernels")


@needs_compiler
def test_the_example_denoises_as_onnx_runtime_does(external_data, tmp_path):
    from examples import denoise

    assert denoise.main([str(external_data / "models/real/gtcrn_onnx/model.onnx"), "--out", str(tmp_path)]) == 0
