"""Making up inputs that a graph accepts and responds to: realistic sizes, and values that suit each input's role."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from opforge.checking.roles import Kind, Role, roles_of
from opforge.checking.sizes import choose_sizes
from opforge.core import dims, dtypes
from opforge.core.errors import ArgumentError, OpforgeError, ShapeError
from opforge.core.graph import Graph, Value
from opforge.core.program import Program
from opforge.core.types import Array

# An array for each input, by name.
Sample = dict[str, Array]
Run = Callable[[Sample], dict[str, Array]]


class Scale(NamedTuple):
    """Sizes to aim at: for leading axes, for others, for an image's height, and for samples of sound."""

    rows: int
    steps: int
    height: int
    sound: int


# To try in turn. The later ones serve models that accept only a narrow range of sizes.
REALISTIC = (
    Scale(2, 48, 96, 16_000),
    Scale(3, 21, 64, 9_600),
    Scale(3, 7, 32, 512),
    Scale(2, 256, 224, 256),
    Scale(2, 2, 2, 2),
    Scale(1, 1, 1, 1),
)
TYPICAL = (Scale(4, 64, 96, 16_000), *REALISTIC)

_MAX_ELEMENTS = 1 << 27
# Past so many draws, signals lean to one sign and then the other, for a model that branches on their mean.
_BALANCED_DRAWS = 4


class _Style(NamedTuple):
    """How to fill inputs. `integers` bounds those whose purpose the graph does not show."""

    signed: bool
    integers: tuple[int, int]


# All but the first are cautious, for a model that refused it.
_STYLES = (_Style(True, (1, 4)), _Style(False, (0, 1)), _Style(False, (1, 1)))


class _Draw(NamedTuple):
    number: int
    sizes: Mapping[str, int]
    style: _Style
    random: np.random.Generator


class Case(NamedTuple):
    inputs: Sample
    outputs: dict[str, Array]


class _Gate(Program):
    def _execute(self, inputs: list[Array], state: object) -> tuple[Array, ...]:
        return tuple(inputs)

    def admit(self, sample: Sample) -> Sample:
        self._output_names = self._input_names
        return self.run(sample)


def admitted(graph: Graph, sample: Sample) -> Sample:
    """The sample in the graph's order, once it has passed the checks that every program makes on its inputs."""
    return {name: np.asarray(array, order="C") for name, array in _Gate(graph).admit(sample).items()}


def generate_case(program: Program, scales: Sequence[Scale] = REALISTIC) -> Case:
    """A seeded set of inputs on which the program runs, with its outputs."""
    return next(generate_groups(program.graph, program.run, 1, scales))[0]


def generate_groups(
    graph: Graph, run: Run, count: int, scales: Sequence[Scale] = REALISTIC, more_steps: Mapping[str, int] | None = None
) -> Iterator[list[Case]]:
    """For each scale at which `run` accepts inputs, `count` seeded cases of the same sizes. There is at least one.

    `more_steps` names symbols that count steps, each with a number to add to the scale's.
    """
    for value in graph.inputs:
        if value.shape is None:
            raise ArgumentError(f"cannot generate the input {value.name!r}, whose rank is unknown; use --shape")
    roles, random, numbers = roles_of(graph), np.random.default_rng(0), itertools.count()
    failures = []
    for scale in scales:
        try:
            sizes = _sizes(graph, roles, scale, more_steps or {})
            draws = [_Draw(next(numbers), sizes, _STYLES[0], random) for _ in range(count)]
            group = [_case(graph, run, roles, draw) for draw in draws]
        except OpforgeError as error:
            failures.append(error)
        else:
            yield group
    if len(failures) == len(scales):
        raise ArgumentError(f"cannot generate inputs that the model accepts, so give some with --input: {failures[0]}")


def varied(graph: Graph, sample: Sample) -> Sample:
    """Other numbers of the same kind, to see whether the outputs respond."""
    random, roles = np.random.default_rng(0), roles_of(graph)

    def vary(array: Array, role: Role) -> Array:
        if role.kind in (Kind.LENGTHS, Kind.MASK, Kind.SHAPE, Kind.VOLUME):
            return array
        mixed = random.choice(array.ravel(), array.shape)
        if not dtypes.is_inexact(array.dtype) or role.kind is Kind.IDS:
            return np.asarray(mixed, array.dtype)
        return np.asarray(mixed * random.uniform(0.5, 1, array.shape), array.dtype)

    return {value.name: vary(sample[value.name], role) for value, role in roles.items()}


def _sizes(graph: Graph, roles: Mapping[Value, Role], scale: Scale, more_steps: Mapping[str, int]) -> dict[str, int]:
    wishes: dict[dims.Size, int] = {}
    for value, role in roles.items():
        shape = value.shape or ()
        if role.kind is Kind.IMAGE:
            height, width = (shape[int(axis)] for axis in role.details)
            wishes |= {height: scale.height, width: 2 * scale.height}
        elif role.kind is Kind.AUDIO:
            wishes[shape[-1]] = scale.sound
    by_name = {str(size): wish for size, wish in wishes.items()}
    by_name |= {name: by_name.get(name, scale.steps) + more for name, more in more_steps.items()}
    sizes = choose_sizes(graph, scale.rows, scale.steps, by_name)
    growing = [x for node in graph.nodes for x in node.outputs if dims.symbols_of(x.shape)]
    for value in (*graph.inputs, *growing):
        elements = math.prod(_known(value.shape or (), sizes))
        if elements > _MAX_ELEMENTS:
            raise ShapeError(f"the value {value.name!r} would have {elements} elements")
    return sizes


def _case(graph: Graph, run: Run, roles: Mapping[Value, Role], draw: _Draw) -> Case:
    """The first style that gives finite outputs, as a logarithm needs positive inputs; else the first that runs."""
    cases, failures = [], []
    for style in _STYLES:
        inputs = {value.name: _array(value, role, draw._replace(style=style)) for value, role in roles.items()}
        try:
            cases.append(Case(inputs, run(admitted(graph, inputs))))
        except OpforgeError as error:
            failures.append(error)
            continue
        if all(np.isfinite(output).all() for output in cases[-1].outputs.values()):
            return cases[-1]
    if not cases:
        raise failures[0]
    return cases[0]


def _array(value: Value, role: Role, draw: _Draw) -> Array:
    shape, details, random = dims.substitute(value.shape, draw.sizes), _known(role.details, draw.sizes), draw.random
    count, is_first_style = math.prod(shape), draw.style is _STYLES[0]
    largest = int(np.iinfo(value.dtype).max) if dtypes.is_integer(value.dtype) else 2048
    if role.kind is Kind.LENGTHS and details:
        array = _lengths(min(*details, largest), count).reshape(shape)
    elif role.kind is Kind.MASK:
        array = np.arange(shape[-1]) < _lengths(shape[-1], math.prod(shape[:-1])).reshape(*shape[:-1], 1)
    elif role.kind is Kind.IDS and details and draw.style is not _STYLES[-1]:
        array = random.integers(0, max(min(*details, largest) // (1 if is_first_style else 2), 1), shape)
    elif role.kind is Kind.SHAPE and count:
        # The tensor's own sizes in another order, merged or padded with ones to the rank that is asked for.
        array = np.reshape([math.prod(details[count - 1 :]), *[*details, *[1] * count][: count - 1]], shape)
    elif role.kind is Kind.CHOICE and count == 1:
        # A number that is not tested for takes the other branch. Half of a sample rate is often one too.
        other = details[0] // 2 if details[0] else 1
        options = [*details, other] if is_first_style else details
        array = np.full(shape, options[draw.number % len(options)])
    elif role.kind is Kind.CHOICE:
        # Every other draw favours a few classes, as text does.
        odds = 1 / np.arange(1, len(details) + 1) ** (draw.number % 2)
        array = random.choice(random.permutation(details), shape, p=odds / odds.sum())
    elif role.kind is Kind.VOLUME:
        array = random.uniform(0.9, 1.1, shape) if dtypes.is_inexact(value.dtype) else np.ones(shape)
        array.flat[details] = 0
    elif value.dtype.kind == "b":
        array = random.random(shape) < 0.5 if count > 1 else np.full(shape, draw.number % 2)
    elif value.dtype == np.uint8 and is_first_style:
        array = (_signal(shape, role.kind, details, draw) + 1) * 127.5
    elif dtypes.is_integer(value.dtype):
        array = random.integers(draw.style.integers[0], draw.style.integers[1] + 1, shape)
    else:
        array = _signal(shape, role.kind, details, draw)
        array = array + 1j * random.uniform(-1, 1, shape) if value.dtype.kind == "c" else array
    return np.asarray(array).astype(value.dtype)


def _lengths(steps: int, count: int) -> Array:
    # Unequal on purpose: a runtime that ignores lengths gets full rows right.
    return np.linspace(steps, (steps + 3) // 4, count).round()


def _signal(shape: tuple[int, ...], kind: Kind, axes: Sequence[int], draw: _Draw) -> Array:
    """Numbers from -1 to 1. Trained models make little of noise, so every other image or sound has a structure."""
    signal = draw.random.uniform(-1, 1, shape)
    if kind is Kind.IMAGE and draw.number % 2:
        page = _writing(shape[0], shape[axes[0]], shape[axes[1]], draw.random)
        signal = 0.1 * signal + 0.9 * np.expand_dims(page, 1 if axes[0] == 2 else 3)
    elif kind is Kind.AUDIO and draw.number % 2:
        signal = 0.05 * signal + 0.9 * _voice(shape, draw.random)
    elif draw.number >= _BALANCED_DRAWS:
        signal = 0.5 * signal + 0.5 * (-1) ** draw.number
    return signal if draw.style.signed else 0.55 + 0.45 * signal


def _writing(pages: int, height: int, width: int, random: np.random.Generator) -> Array:
    """Lines of dark marks on a light ground, as text has."""
    rows, columns = np.arange(height)[:, None], np.arange(width)
    strokes = random.random((pages, height // 4 + 1, width // 2 + 1)) < 0.5
    pitch = height if height <= 64 else 48
    in_line = np.abs(rows % pitch / pitch - 0.5) < 0.2
    in_word = (columns % 14 < 10) & (columns > width // 16) & (columns < width - width // 16)
    return 1 - 2.0 * (strokes[:, rows // 4, columns // 2] & in_line & in_word)


def _voice(shape: tuple[int, ...], random: np.random.Generator) -> Array:
    """The harmonics of a pitch in the range of speech, rising and falling in loudness, at 16,000 samples a second."""
    seconds, pitch = np.arange(shape[-1]) / 16_000, random.uniform(100, 250, (*shape[:-1], 1))
    tone = sum(np.sin(2 * np.pi * harmonic * pitch * seconds) / harmonic for harmonic in range(1, 12)) / 2
    return np.asarray(tone * (0.6 + 0.4 * np.cos(2 * np.pi * 4 * seconds)))


def _known(limits: Sequence[dims.Size], sizes: Mapping[str, int]) -> list[int]:
    """Those sizes that do not depend on data, as numbers."""
    return [size for size in dims.substitute(tuple(limits), sizes) if isinstance(size, int)]
