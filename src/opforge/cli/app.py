"""The commands and their options."""

import math
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

import opforge

if TYPE_CHECKING:
    from opforge.checking.check import Settings

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="opforge makes no network call, and loads OpenVINO and ONNX Runtime with their usage reports turned off.",
)


class Backend(StrEnum):
    native = "native"
    openvino = "openvino"
    onnxruntime = "onnxruntime"


class Format(StrEnum):
    paddle = "paddle"
    onnx = "onnx"
    mindir = "mindir"


_MODEL_HELP = "A Paddle, ONNX or MindIR file, or the folder that holds it."

ModelPath = Annotated[Path, Argument(metavar="MODEL", help=_MODEL_HELP, show_default=False)]
Inputs = Annotated[
    list[str] | None,
    Option(
        "--input",
        "-i",
        metavar="FILE",
        help="An .npz file of inputs by name, or one input as NAME=FILE.npy. Repeatable.",
    ),
]
Shapes = Annotated[
    list[str] | None,
    Option(
        "--shape",
        metavar="INPUT=DIMS",
        help="Fix or name an input's dims, as in x=1,3,48,width. A dim written _ stays as it is. Repeatable.",
    ),
]
Selected = Annotated[
    list[str] | None,
    Option("--select", metavar="NAME", help="Return this value in place of the model's own outputs. Repeatable."),
]
Int8 = Annotated[
    bool | None,
    Option(
        "--int8/--no-int8",
        help="Run recurrent layers natively in int8 and report the error, or run them all in floats. "
        "By default, those that the model stores in int8 run so.",
        show_default=False,
    ),
]
Tolerance = Annotated[
    float | None,
    Option(
        min=0,
        metavar="SHARE",
        help="The difference to allow, as a share of an output's largest magnitude (at least 1).",
    ),
]
Timeout = Annotated[
    float | None,
    Option(min=0.001, max=1e6, metavar="S", help="How long each load or run of the check may take; 60 by default."),
]
Strict = Annotated[bool, Option("--strict", help="Fail, and write nothing, if the check cannot tell.")]
Streaming = Annotated[
    list[str] | None,
    Option(
        metavar="INPUT=AXIS",
        help="Take this input in chunks along its time axis. States become inputs and outputs. Repeatable.",
    ),
]
Check = Annotated[bool, Option(help="Run the written file and compare it with the source.")]
States = Annotated[
    list[str] | None,
    Option("--state", metavar="INPUT=OUTPUT", help="Feed this input from that output, from zeros on. Repeatable."),
]
Json = Annotated[bool, Option("--json", help="Print one JSON object in place of tables.")]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"opforge {opforge.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Inspect, run, convert, build and time Paddle, ONNX and MindIR models."""


@app.command()
def inspect(
    model: ModelPath,
    shape: Shapes = None,
    select: Selected = None,
    json: Json = False,
    values: Annotated[bool, Option("--values", help="List the names that --select takes.")] = False,
) -> None:
    """Show a model's inputs, outputs and operators, and what each backend cannot run."""
    from opforge.checking.requests import Request
    from opforge.cli.inspect import inspect_model

    inspect_model(Request(model, shape, select), all_values=values, as_json=json)


@app.command()
def run(
    model: ModelPath,
    inputs: Inputs = None,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE.npz", help="Write the outputs here, by name.")
    ] = None,
    backend: Annotated[Backend, Option("--backend", "-b", help="What runs the model.")] = Backend.native,
    select: Selected = None,
    json: Json = False,
    int8: Int8 = None,
) -> None:
    """Run a model on inputs from .npy or .npz files."""
    from opforge.checking.requests import Request
    from opforge.cli.models import open_model
    from opforge.cli.run import run_model

    if int8 is not None and backend is not Backend.native:
        raise typer.BadParameter("it needs the native backend", param_hint="--int8" if int8 else "--no-int8")
    run_model(open_model(Request(model, None, select)), inputs or [], output, backend.value, int8=int8, as_json=json)


@app.command()
def convert(
    source: Annotated[Path, Argument(metavar="SRC", help=_MODEL_HELP, show_default=False)],
    destination: Annotated[
        Path, Argument(metavar="DST", help="An .onnx file, or an .xml file for OpenVINO IR.", show_default=False)
    ],
    shape: Shapes = None,
    select: Selected = None,
    inputs: Inputs = None,
    check: Check = True,
    tolerance: Tolerance = None,
    json: Json = False,
    opset: Annotated[
        int | None, Option(min=17, metavar="N", help="The ONNX opset to write, from 17.", show_default=False)
    ] = None,
    half_weights: Annotated[
        bool, Option("--half-weights", help="Store float32 weights as float16. The arithmetic stays in float32.")
    ] = False,
    timeout: Timeout = None,
    strict: Strict = False,
    runtime_precision: Annotated[
        bool, Option("--runtime-precision", help="Let OpenVINO run the IR in bfloat16 or float16 where it prefers.")
    ] = False,
    float32: Annotated[
        bool, Option("--float32", help="Replace float64, which OpenVINO lacks, by float32, also in inputs and outputs.")
    ] = False,
    streaming: Streaming = None,
) -> None:
    """Convert a model to ONNX or OpenVINO IR, and check the result on given or generated inputs."""
    from opforge.checking.requests import Request
    from opforge.cli.convert import convert_model

    settings = _settings(check, inputs, tolerance, timeout, strict)
    if opset is not None and destination.suffix.lower() == ".xml":
        raise typer.BadParameter("OpenVINO IR has no ONNX opset", param_hint="--opset")
    if runtime_precision and destination.suffix.lower() == ".onnx":
        raise typer.BadParameter("it applies only to OpenVINO IR", param_hint="--runtime-precision")
    keywords = {"opset": opset, "half_weights": half_weights, "runtime_precision": runtime_precision}
    options = {name: value for name, value in keywords.items() if value}
    request = Request(source, shape, select)
    convert_model(
        request,
        destination,
        options,
        inputs or [],
        settings and settings._replace(half_weights=half_weights, runtime_precision=runtime_precision),
        float32=float32,
        streaming=streaming or [],
        as_json=json,
    )


def _settings(
    check: bool, inputs: list[str] | None, tolerance: float | None, timeout: float | None, strict: bool
) -> "Settings | None":
    from opforge.checking.check import DEFAULT_SECONDS, Settings

    if not check and (inputs or strict or tolerance is not None or timeout is not None):
        raise typer.BadParameter(
            "--input, --strict, --tolerance and --timeout serve the check", param_hint="--no-check"
        )
    for name, number in (("--tolerance", tolerance), ("--timeout", timeout)):
        if number is not None and math.isnan(number):
            raise typer.BadParameter("nan is not a number", param_hint=name)
    return Settings(tolerance=tolerance, seconds=timeout or DEFAULT_SECONDS, strict=strict) if check else None


@app.command()
def build(
    model: ModelPath,
    folder: Annotated[Path, Argument(metavar="DIR", help="Where the files go.", show_default=False)],
    name: Annotated[
        str, Option("--name", metavar="NAME", help="The start of the files' and functions' names.")
    ] = "net",
    shape: Shapes = None,
    select: Selected = None,
    streaming: Streaming = None,
    state: States = None,
    int8: Annotated[
        bool | None,
        Option(
            "--int8/--no-int8",
            help="Keep all recurrent layers' weights in int8, or none. By default, those that the model stores so.",
            show_default=False,
        ),
    ] = None,
    target: Annotated[
        str | None, Option(metavar="TRIPLE", help="Such as aarch64-linux-gnu. By default, this system.")
    ] = None,
    cpu: Annotated[
        str | None,
        Option(metavar="NAME", help="Such as x86-64, cortex-a53 or native. On x86-64, x86-64-v3 by default."),
    ] = None,
    inputs: Inputs = None,
    check: Check = True,
    tolerance: Tolerance = None,
    timeout: Timeout = None,
    strict: Strict = False,
    json: Json = False,
) -> None:
    """Compile a model into a C library that needs no Python, and check it against the model."""
    from opforge.backends.library.targets import Target
    from opforge.checking.requests import Request
    from opforge.cli.build import build_model

    build_model(
        Request(model, shape, select),
        folder,
        name,
        Target.of(target, cpu),
        streaming=streaming or [],
        states=state or [],
        int8=int8,
        inputs=inputs or [],
        settings=_settings(check, inputs, tolerance, timeout, strict),
        as_json=json,
    )


@app.command()
def bench(
    model: ModelPath,
    inputs: Inputs = None,
    shape: Shapes = None,
    select: Selected = None,
    backend: Annotated[
        list[Backend] | None, Option("--backend", "-b", help="Time only this backend. Repeatable.")
    ] = None,
    seconds: Annotated[float, Option(min=0, max=3600, metavar="S", help="How long to time each backend.")] = 1.0,
    json: Json = False,
    int8: Int8 = None,
) -> None:
    """Time a model on each installed backend, on given or generated inputs."""
    from opforge.checking.requests import Request
    from opforge.cli.bench import bench_model
    from opforge.cli.models import open_model

    names = [each.value for each in backend or Backend]
    bench_model(open_model(Request(model, shape, select)), inputs or [], names, seconds, int8=int8, as_json=json)


@app.command()
def ops(
    format: Annotated[
        Format | None, Option(case_sensitive=False, help="List the operators that are read from this format instead.")
    ] = None,
    json: Json = False,
) -> None:
    """Show what each operator supports."""
    from opforge.cli.support import show_operators, show_reader

    if format is None:
        show_operators(as_json=json)
    else:
        show_reader(format.value, as_json=json)


@app.command()
def warmup(
    model: Annotated[
        Path | None, Argument(metavar="[MODEL]", help="Compile only what this model needs.", show_default=False)
    ] = None,
    shape: Shapes = None,
    select: Selected = None,
    streaming: Streaming = None,
    state: States = None,
    int8: Annotated[bool, Option("--int8", help="For a program that is compiled with int8=True.")] = False,
) -> None:
    """Compile the CPU kernels into their cache ahead of time, as for a container image."""
    from opforge.checking.requests import Request
    from opforge.cli.warmup import compile_for_model, compile_kernels

    if model is not None:
        compile_for_model(Request(model, shape, select), streaming or [], state or [], int8=int8)
    elif shape or select or streaming or state or int8:
        raise typer.BadParameter("its options describe a model", param_hint="MODEL")
    else:
        compile_kernels()
