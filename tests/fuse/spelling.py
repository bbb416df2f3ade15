"""Source text of a module whose loops over time are spelled at random. All of them are spellings that `fuse` takes."""

import random
import textwrap

_MODULE = """\
import torch
from torch import nn


def mix(a, b):
    return torch.tanh(a) * 0.5 + b


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.randn(3, 3, dtype=torch.float64) * 0.3)
        self.cells = nn.ModuleList([nn.Linear(3, 3, dtype=torch.float64) for _ in range(2)])

    def gate(self, a):
        return torch.sigmoid(a @ self.w)

    def forward(self, x, u):
{}
"""
# With the batch of 2 and the width of 3, enough for a producer of 12 steps to move into the loop.
_WIDE = 256


class Spelling:
    """`source` defines `Model`. It takes two tensors of shape (2, 3), with the steps inserted at `axis`."""

    def __init__(self, seed):
        self._random = random.Random(seed)
        self.axis, self.loops = self._pick(0, 1, 1, 2), self._pick(1, 1, 2)
        lines, results, earlier = [f"T = x.shape[{self.axis}]"], [], None
        for name in "ab"[: self.loops]:
            loop = _Loop(self._random, name, self.axis, earlier)
            lines, results, earlier = lines + loop.lines, results + loop.results, loop.full_list
        body = "\n".join([*lines, f"return {', '.join(results)}"])
        self.source = _MODULE.format(textwrap.indent(body, " " * 8))

    def _pick(self, *choices):
        return self._random.choice(choices)


class _Loop:
    """Its variables end in `name`. `full_list` names its list, if that has an item for each step."""

    def __init__(self, source, name, axis, earlier):
        self._random, self._name, self._axis = source, name, axis
        self._before, self._body, self._after, self.results, self.full_list = [], [], [], [], None
        self._has_number, self._is_whole = True, True
        head, value = self._head(earlier)
        value = self._with_number(value) if self._has_number else value
        for number in range(self._pick(1, 1, 2)):
            value = self._state(f"{name}{number}", value)
        self._collect(self._inner(value))
        self.lines = [*self._before, head, *[f"    {line}" for line in self._body], *self._after]

    def _pick(self, *choices):
        return self._random.choice(choices)

    def _at(self, tensor, index):
        return f"{tensor}[{('', ':, ', '..., ')[self._axis]}{index}]"

    def _head(self, earlier):
        """The `for` line, and an expression for the step's input."""
        axis = self._axis
        kind = self._pick("range", "range", "range", "items", "items", *["earlier"] * 4 * bool(earlier))
        if kind == "range":
            return self._range()
        if kind == "earlier":
            items, value = earlier, "v"
            if self._pick(True, False, False):
                return f"for t in range(len({earlier})):", f"{earlier}[t]"
        else:
            items, value = self._pick(
                (f"x.movedim({axis}, 0)" if axis else "x", "v"),
                (f"x.unbind({axis})", "v"),
                (f"torch.unbind(x, dim={axis})", "v"),
                (f"x.split(1, {axis})", f"v.squeeze({axis})"),
                (f"x.chunk(T, dim={axis})", f"v.squeeze({axis})"),
            )
        target = "v"
        if self._pick(True, False, False, False):
            items = f"reversed({items})"
        if self._pick(True, False, False):
            items, target, value = f"zip({items}, u.unbind({axis}))", "(v, q)", f"{value} * q"
        self._has_number = self._pick(True, False)
        return (f"for t, {target} in enumerate({items}):" if self._has_number else f"for {target} in {items}:"), value

    def _range(self):
        self._is_whole = self._pick(True, False)
        if self._is_whole:
            items, indices = self._pick("range(T)", "reversed(range(T))", "range(T - 1, -1, -1)"), ["t", "T - 1 - t"]
        else:
            items, indices = self._pick(
                ("range(1, T)", ["t", "t - 1"]),
                ("range(T - 1)", ["t", "t + 1"]),
                ("range(3, T - 1)", ["t", "t + 1", "t - 1", "t - 3"]),
                ("range(1, T, 2)", ["t", "t - 1"]),
                ("reversed(range(T - 1))", ["t", "t + 1"]),
                ("range(T - 2, 0, -2)", ["t", "t + 1", "t - 1"]),
            )
        value = f"{self._at('x', self._pick(*indices))} * {self._at('u', self._pick(*indices))}"
        if self._pick(True, False, False):
            name = self._name
            product = self._pick(
                f"torch.exp(-(x * x)[..., None] * rate_{name})",
                f"x.unsqueeze(-1) * rate_{name} * u[..., None]",
                f"torch.einsum('ijk,n->ijkn', u, rate_{name})",
            )
            self._before += [f"rate_{name} = torch.linspace(0, 1, {_WIDE}, dtype=x.dtype)", f"wide_{name} = {product}"]
            value += f" + wide_{name}[{':, ' * self._axis}{self._pick(*indices)}].mean(-1)"
        return f"for t in {items}:", value

    def _with_number(self, value):
        self._body.append(f"z = {value}")
        self._body += self._pick(
            [],
            [],
            ["z = z + 0.01 * t"],
            ["z = z / (t + 1)"],
            ["z = z * 0.9 ** t"],
            ["if t == 0:", "    z = z * 2"],
            ["if t < 5:", "    z = -z"],
            ["z = z if t == T - 1 else z * 0.5"],
            ["if t % 2:", "    z = z.sin()"],
        )
        return "z"

    def _state(self, name, value):
        """Add a state that takes in the value, and give an expression for it."""
        start = self._pick(
            "None", "0", "0.5", "x.new_zeros(2, 3)", "x.new_ones(3)", "x.new_zeros(1, 1)", self._at("u", "0")
        )
        home = self._pick("local", "local", "tuple", "list", "dict", "attribute")
        place = {"list": f"s_{name}[0]", "dict": f"s_{name}['h']", "attribute": f"self.h_{name}"}.get(home, f"h_{name}")
        first = {"tuple": f"({start}, 1.0)", "list": f"[{start}]", "dict": f"{{'h': {start}}}"}
        self._before.append(f"s_{name} = {first[home]}" if home in first else f"{place} = {start}")
        self._body += [f"i_{name} = {value}", *[f"{place}, c_{name} = s_{name}"] * (home == "tuple")]
        new = self._pick(
            "0.5 * {h} + {i}", "torch.tanh({h} + {i})", "mix({h} - {i}, {i})", "self.gate({i}) * {h} + {i}"
        )
        new = new.format(h=place, i=f"i_{name}")
        if start != "None":
            self._body.append(f"{place} = {new}")
        else:
            self._body += self._pick(
                [f"{place} = i_{name} if {place} is None else {new}"],
                [f"if {place} is None:", f"    {place} = torch.zeros_like(i_{name})", f"{place} = {new}"],
            )
        self._body += [f"s_{name} = {place}, 0.5 * c_{name} + {place}"] * (home == "tuple")
        self.results += [f"s_{name}" if home in first else place] * self._pick(0, 1)
        return place

    def _inner(self, value):
        layers = f"layers_{self._name}"
        inner = self._pick(
            [],
            [],
            ["for cell in self.cells:", "    y = torch.tanh(cell(y))"],
            ["for _ in range(3):", "    y = y - 0.1 * y.sin()"],
            ["for weight in (0.5, 0.25):", "    y = mix(y, weight * y)"],
            ["for k in range(2):", f"    y = {layers}[k] = torch.tanh(self.cells[k](y) + {layers}[k])"],
        )
        self._before += [f"{layers} = [x.new_zeros(2, 3) for _ in range(2)]"] * (layers in "".join(inner))
        self._body += [f"y = {value}", *inner]
        return "y"

    def _collect(self, value):
        name, axis = f"out_{self._name}", self._pick(0, 1, 2, -1)
        kind = self._pick("list", "list", "list", "sum", *["slices"] * 2 * self._has_number)
        home = self._pick("local", "local", "dict", "attribute")
        place = {"local": name, "dict": f"{name}['y']", "attribute": f"self.{name}"}[home]
        if kind == "sum":
            start, result = self._pick("0", "0.0", "x.new_zeros(2, 3)"), place
            self._body.append(self._pick(f"{place} += {value}", f"{place} = {place} + {value}"))
        elif kind == "slices":
            start, result = self._pick("torch.zeros_like(x)", "x.new_ones(x.shape)", "u.clone()"), place
            self._body.append(f"{self._at(place, 't')} {self._pick('=', '=', '+=')} {value}")
        else:
            start, (item, join) = (
                "[]",
                self._pick(
                    (value, f"torch.stack({{}}, {axis})"),
                    (value, f"torch.stack({{}}, dim={axis})"),
                    (f"{value}.unsqueeze({axis})", f"torch.cat({{}}, {axis})"),
                    (value, f"torch.cat({{}}, dim={min(axis, 1)})"),
                ),
            )
            result = join.format(place + self._pick("", "", "[::-1]"))
            self._body.append(place + self._pick(f".append({item})", f" += [{item}]", f".insert(0, {item})"))
            self.full_list = place if self._is_whole and item == value else None
        self._before.append(f"{name} = {{'y': {start}}}" if home == "dict" else f"{place} = {start}")
        self.results.append(result)
