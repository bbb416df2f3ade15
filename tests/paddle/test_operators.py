"""Every operator against real Paddle, through the programs that tools/record_paddle wrote in both generations."""

from pathlib import Path

import numpy as np
import pytest

import opforge as of
from opforge.readers.paddle import OPERATORS, legacy, pir
from opforge.readers.paddle.operators import arithmetic
from opforge.readers.paddle.program import walk
from opforge.readers.paddle.table import TABLES
from opforge.testing import assert_matches

DATA = Path(__file__).parents[1] / "data"
FAMILIES = sorted(folder for folder in (DATA / "paddle").iterdir() if not folder.name.endswith("_refused"))


def parsed(folder):
    path = next(file for file in folder.iterdir() if file.name in ("model.json", "model.pdmodel", "__model__"))
    return (pir if path.suffix == ".json" else legacy).read_program(path)


def mismatches(folder, backend, part=None):
    """The cases that differ from Paddle's results, among all or among a slice of them."""
    recorded = dict(np.load(folder / "io.npz"))
    graph = of.load(folder, outputs=part and parsed(folder).outputs[part])
    program, cases, found = of.compile(graph, backend), list(enumerate(recorded["cases"])), {}
    for run in range(2):
        results = program(*[recorded[f"{run}/in/{value.name}"] for value in graph.inputs])
        for (position, case), result in zip(cases[part] if part else cases, results, strict=True):
            try:
                assert_matches(result, recorded[f"{run}/out/{position}"])
            except AssertionError as error:
                found[str(case)] = str(error)
    return found


@pytest.mark.parametrize("folder", FAMILIES, ids=lambda folder: folder.name)
def test_results_are_paddles(folder):
    assert mismatches(folder, "native") == {}


@pytest.mark.parametrize("name", ["legacy_networks", "pir_networks", "pir_exported", "pir_arithmetic"])
def test_results_are_paddles_on_openvino(name):
    assert mismatches(DATA / "paddle" / name, "openvino") == {}


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
@pytest.mark.parametrize(
    "name",
    [
        *("pir_edges", "legacy_ragged_recurrent", "pir_decoding", "pir_functions"),
        *("pir_loops", "legacy_cell_loops", "legacy_branches", "pir_arrays"),
        *("legacy_grid_ties", "pir_scattering"),
    ],
)
def test_edges_are_paddles_on_other_backends(name, backend):
    assert mismatches(DATA / "paddle" / name, backend) == {}


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_pooling_is_paddles_on_other_backends(backend):
    # OpenVINO takes much longer to compile all the cases as one model.
    for first in range(6):
        assert mismatches(DATA / "paddle" / "pir_pooling", backend, slice(first, None, 6)) == {}


@pytest.mark.parametrize(
    ("name", "release"),
    [
        ("legacy_releases", (2, 6)),
        ("legacy_releases_3.3", (3, 3)),
        ("pir_releases_3.0", (3, 0)),
        ("pir_releases", (3, 3)),
    ],
)
def test_the_release_is_read_from_the_file(name, release):
    assert parsed(DATA / "paddle" / name).release == release


def graph_of(name, case):
    folder = DATA / "paddle" / name
    output = parsed(folder).outputs[list(np.load(folder / "io.npz")["cases"]).index(case)]
    return of.load(folder, outputs=[output])


def case_of(name, case, backend="native"):
    return of.compile(graph_of(name, case), backend)


@pytest.mark.parametrize(("release", "is_exact"), [((2, 6), False), ((3, 0), False), ((3, 1), True)])
def test_floats_within_1e_8_were_equal(release, is_exact):
    x, y = np.float32([[1e-9, 1e-8, 2e-8, 0, np.inf, np.nan], [0, 0, 0, 0, np.inf, np.nan]])
    expected = np.array([not is_exact, not is_exact, False, True, True, False])
    with np.errstate(invalid="ignore"):
        assert_matches([arithmetic.equal(x, y, release=release)], [expected])
        assert_matches([arithmetic.not_equal(x, y, release=release)], [~expected])


def test_zeros_in_the_shape_of_a_tensor_that_turns_out_empty():
    empty = np.zeros((2, 0, 4), np.float32)
    assert case_of("legacy_releases", "zeros in a dynamic shape")(empty)[0].shape == (2, 0, 2, 2)
    with pytest.raises(of.ShapeError, match="a 0 in the shape of an empty tensor"):
        case_of("pir_releases", "zeros in a dynamic shape")(empty)


@pytest.mark.parametrize("backend", ["native", "openvino"])
@pytest.mark.parametrize(("name", "factor"), [("pir_releases", 0.7), ("legacy_releases_3.3", float(np.float32(0.7)))])
def test_a_dynamic_size_is_scaled_as_in_float64(name, factor, backend):
    program, widths = case_of(name, "scale of a larger dynamic size", backend), range(1, 80)
    found = [program(np.zeros((1, 1, 1, width), np.float32))[0].shape[3] for width in widths]
    assert found == [int(10 * width * factor) for width in widths]


def test_every_operator_was_recorded():
    used = {generation: set() for generation in TABLES}
    for folder in (*FAMILIES, *DATA.glob("models/legacy_*"), *DATA.glob("models/pir_*")):
        program = parsed(folder)
        used[program.generation].update(operation.type for operation in walk(program.operations))
    untested = {generation: table.keys() - used[generation] for generation, table in TABLES.items()}
    # Paddle 3.3 writes only one of the two forms of these, in place or not.
    other_forms = {"assign_value", "batch_norm", "increment", "set_value", "set_value_with_tensor"}
    # No release since 2.5 has the copy that `StaticRNN` put around its states.
    assert untested == {"legacy": {"rnn_memory_helper"}, "PIR": other_forms | {"index_put_", "masked_fill_"}}


def test_the_table_names_the_generations():
    assert OPERATORS["reshape2"] == ("legacy",)
    assert OPERATORS["data"] == ("PIR",)
    assert OPERATORS["rnn_grad"] == ("legacy", "PIR")


@pytest.mark.parametrize("generation", ["legacy", "pir"])
@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("digamma", "unsupported Paddle operator: digamma$"),
        ("cumprod", "unsupported Paddle operators: cumprod, lgamma$"),
        ("random dropout", "dropout operator .* random dropout is not supported"),
        ("random dropout between layers", "rnn operator .* random dropout between layers"),
        ("pooling indices", "the Mask of a max_pool2d_with_index operator"),
        ("squeeze of unknown sizes", "a symbolic size may turn out 1"),
    ],
)
def test_what_is_not_implemented_is_refused(generation, case, message):
    with pytest.raises(of.ModelError, match=message):
        case_of(f"{generation}_refused", case)
