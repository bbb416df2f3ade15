"""Resize and Upsample beside ONNX Runtime, at sizes that the file does not fix."""

import itertools

import numpy as np
import pytest

import opforge as of
from opforge.ops.resizing import COORDINATES, ROUNDINGS
from opforge.ops.sampling import ints, values
from tests.readers.onnx.building import BACKENDS, assert_runs_like_onnx_runtime, load, parsed, saved

IMAGES = [[values(1, 2, height, width)] for height, width in ((4, 6), (7, 10), (3, 5))]


def floats(*numbers):
    return np.array(numbers, np.float32)


@pytest.mark.parametrize("coordinates", COORDINATES)
def test_every_mode_with_scales_and_with_sizes(tmp_path, coordinates):
    modes = [f'nearest_mode="{rounding}"' for rounding in ROUNDINGS]
    if coordinates == "half_pixel_symmetric":
        # ONNX Runtime adds an offset of rounding errors here, which floor and ceil turn into whole steps.
        del modes[2:]
    modes += ['mode="linear"', 'mode="cubic"', 'mode="cubic", cubic_coeff_a=-0.5, exclude_outside=1']
    targets = ["up", "odd", "none, fixed", "none, line"]
    nodes = [
        f'y{i} = Resize<{mode}, coordinate_transformation_mode="{coordinates}">(x, none, {target})'
        for i, (mode, target) in enumerate(itertools.product(modes, targets))
    ]
    text = f"(float[1, 2, H, W] x) => ({', '.join(f'y{i}' for i in range(len(nodes)))}) {{ {' '.join(nodes)} }}"
    given = {
        "up": floats(1, 1, 2, 3),
        "odd": floats(1, 1, 0.7, 1.5),
        "fixed": ints([1, 2, 8, 4]),
        "line": ints([1, 2, 1, 9]),
    }
    assert_runs_like_onnx_runtime(
        saved(tmp_path, parsed(text, 11 if "tf_" in coordinates else 19, **given, none=floats())), *IMAGES
    )


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize(("op", "opset", "scales"), [("Upsample", 9, (2, 1.5)), ("Resize", 10, (0.6, 2.5))])
def test_older_opsets(tmp_path, op, opset, scales, mode):
    text = f'(float[1, 2, H, W] x) => (y) {{ y = {op}<mode="{mode}">(x, s) }}'
    assert_runs_like_onnx_runtime(saved(tmp_path, parsed(text, opset, s=floats(1, 1, *scales))), *IMAGES)


def test_the_other_forms_on_every_backend(tmp_path):
    text = """(float[1, 2, H, W] x, float[4] s) => (a, b, c, d, e, f) {
        a = Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">(x, , twice)
        b = Resize<mode="linear">(x, , s)
        c = Resize<mode="linear", antialias=1, axes=[2, 3]>(x, , , small)
        d = Resize<mode="cubic", antialias=1, keep_aspect_ratio_policy="not_larger", axes=[2, 3]>(x, , , small)
        e = Resize<mode="linear", coordinate_transformation_mode="tf_crop_and_resize", extrapolation_value=7.0>(
            x, roi, , fixed)
        f = Resize<mode="cubic">(x, , , fixed)
    }"""
    roi = floats(0, 0, 0.1, -0.3, 1, 1, 1.2, 0.9)
    model = parsed(text, 19, twice=floats(1, 1, 2, 2), small=ints([2, 3]), fixed=ints([1, 2, 5, 8]), roi=roi)
    cases = [[*image, floats(1, 1, 1.3, 0.5)] for image in IMAGES]
    graph = assert_runs_like_onnx_runtime(saved(tmp_path, model), *cases, backends=BACKENDS)
    assert graph.outputs[0].shape == (1, 2, "2*H", "2*W")


def test_interpolated_integers_are_rounded_and_saturated():
    x = np.array([0, 255, 255, 0], np.uint8)
    real = of.ops.resize(x.astype(np.float32), (9,), mode="cubic")
    assert real.max() > 255
    assert real.min() < 0
    np.testing.assert_array_equal(
        of.ops.resize(x, (9,), mode="cubic"), real.round().clip(0, 255).astype(np.uint8), strict=True
    )


@pytest.mark.parametrize(
    ("inputs", "message"),
    [("x", "exactly one"), ("x, , s, n", "exactly one"), ("x, , bad", "positive"), ("x, , short", "2 entries")],
)
def test_bad_targets_are_refused(tmp_path, inputs, message):
    given = {"s": floats(1, 2), "n": ints([2, 2]), "bad": floats(1, -2), "short": floats(2)}
    with pytest.raises(of.ModelError, match=message):
        load(tmp_path, f"(float[2, W] x) => (y) {{ y = Resize({inputs}) }}", **given)
