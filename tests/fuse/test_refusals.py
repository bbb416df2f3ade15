"""Loops that `fuse` leaves as they are written, with one warning or with none."""

import linecache
import random
import traceback
import warnings

import pytest
import torch
from torch import nn

from opforge.core.errors import DTypeError
from opforge.torch import explain, fuse
from tests.fuse.comparing import assert_fused, assert_refused, compare, sequence

REFUSED = []


def refused(cause, **options):
    return lambda target: REFUSED.append(pytest.param(target, cause, options, id=target.__name__))


@refused("control flow depends on the data")
def a_break_on_data(x):
    h = x[0]
    for t in range(len(x)):
        h = h + x[t]
        if (h > 4).any():
            break
    return h, t


@refused("control flow depends on the data")
def a_rare_case_that_happens(x):
    out, h = torch.zeros_like(x), x[0]
    for t in range(len(x)):
        if (x[t] > 1.2).any():
            h = -h
        out[t] = h = h + x[t]
    return out


@refused("uses its number")
def a_growing_slice(x):
    ys = []
    for t in range(len(x)):
        ys.append(x[: t + 1].mean(0))
    return torch.stack(ys)


@refused("changes its type, shape")
def a_growing_state(x):
    out = x[:1]
    for t in range(len(x)):
        out = torch.cat([out, out[-1:] + x[t]])
    return out


@refused("reads a list that it adds to")
def all_earlier_outputs(x):
    ys = [x[0]]
    for a in x:
        ys.append(torch.stack(ys).mean(0) + a)
    return ys


@refused("two names|changes")
def a_list_under_two_names(x):
    ys = []
    log = {"ys": ys}
    for a in x:
        ys.append(a * len(log["ys"]))
    return ys


@refused("also keeps elsewhere", trains=False)
def outputs_that_are_all_one_tensor(x):
    h, ys = x[0].clone(), []
    for a in x:
        h += a
        ys.append(h)
    return torch.stack(ys)


@refused("also keeps elsewhere", trains=False)
def an_output_that_the_next_step_changes(x):
    h, ys = x[0].clone(), []
    for a in x:
        h += a
        h = h.tanh()
        ys.append(h)
    return torch.stack(ys)


@refused("under another name")
def two_states_that_are_one_tensor(x):
    first = second = torch.zeros_like(x[0])
    for a in x:
        first += a
        second += first * 0.1
    return first, second


@refused("under another name")
def a_shifted_view_of_its_output(x):
    earlier, later = x[:-1], x[1:]
    for t in range(len(later)):
        later[t] = 0.5 * earlier[t] + 1
    return x


@refused("other steps' entries", trains=False)
def all_of_its_output(x):
    for t in range(len(x)):
        x[t] = x.mean(0)
    return x


@refused("a later step writes to")
def a_view_that_changes_later(x):
    ys = []
    for t in range(1, len(x)):
        x[t - 1] += 1
        ys.append(x[t])
    return torch.stack(ys)


@refused("another function shares")
def a_variable_of_a_closure(x):
    def scaled(a):
        return a * h

    h = x[0]
    for a in x:
        h = torch.tanh(scaled(a) + 1)
    return h


@refused("torch.manual_seed does not govern")
def a_coin_of_pythons(x):
    h = x[0]
    for a in x:
        h = h + a * (random.random() < 2)
    return h


@pytest.mark.parametrize(("target", "cause", "options"), REFUSED)
def test_it_runs_as_written_and_warns_once(target, cause, options):
    assert_refused(target, f"({cause})", **options)


def test_a_rare_case_that_does_not_happen_is_fused():
    def run(x):
        h = x[0]
        for a in x:
            assert torch.isfinite(h).all()
            h = 0.5 * h + a
            if torch.any(a.isnan()) or not (h < 100).all():
                raise ValueError("out of range")
        return h

    assert_fused(run)
    x = sequence(12)
    x[7, 1, 1] = torch.nan
    with pytest.raises(ValueError, match="out of range"):
        fuse(run)(x)


def test_effects_happen_at_each_step(capsys):
    def run(x):
        h = x[0]
        for t, a in enumerate(x):
            h = h + a
            print(t)
        return h

    with pytest.warns(UserWarning, match="is not fused"):
        fuse(run)(sequence(12))
    assert capsys.readouterr().out.split() == list(map(str, range(12)))


def test_loops_that_are_not_over_time_are_silent():
    class Stack(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Linear(3, 3).double() for _ in range(12))
            for k in range(10):
                setattr(self, f"head{k}", nn.Linear(3, 3).double())

        def forward(self, x):
            names, heads = [], []
            for layer in self.layers:
                x = layer(x)
            for k in range(len(self.layers)):
                x = self.layers[k](x).tanh()
            for k in range(10):
                heads.append(getattr(self, f"head{k}")(x))
            for k in range(20):
                names.append(f"{k}")
            for _ in range(3):
                x = x.sin()
            return x, heads, names

    assert "fused" not in explain(compare(Stack()), sequence(5))


SOURCE = "def run(x):\n    h = x[0]\n    for a in x:\n        h = h + a\n    return h\n"


@pytest.mark.parametrize(
    "shown", ["", SOURCE.replace("+", "-"), SOURCE.replace("    return", "        return"), "def ("]
)
def test_source_that_is_missing_or_was_edited_is_not_used(tmp_path, shown):
    (path := tmp_path / "edited.py").write_text(shown)
    exec(compile(SOURCE, str(path), "exec"), names := {})
    x = sequence(12)
    with pytest.warns(UserWarning, match=r"edited.py:3 is not fused.*source code"):
        torch.testing.assert_close(fuse(names["run"])(x), x[0] + x.sum(0))


def test_a_notebooks_cell_is_fused(monkeypatch):
    monkeypatch.setitem(linecache.cache, "<cell 1>", (len(SOURCE), None, SOURCE.splitlines(True), "<cell 1>"))
    exec(compile(SOURCE, "<cell 1>", "exec"), names := {"__name__": "__main__"})
    assert "<cell 1>:3: fused" in explain(names["run"], sequence(12))


@pytest.mark.parametrize("steps", [2, 12])
def test_a_traceback_points_at_the_users_line(steps):
    @fuse
    def run(x, tokens):
        h = x[0]
        for t in range(len(x)):
            h = h + x[t]
            h = h * x[0, 0][tokens[t]]
        return h

    tokens = torch.zeros(steps, 3, dtype=torch.int64)
    run(sequence(steps), tokens)
    tokens[-1] = 3
    with pytest.raises(IndexError, match="out of bounds") as caught:
        run(sequence(steps), tokens)
    last = traceback.extract_tb(caught.tb)[-1]
    assert (last.filename, last.name, last.line) == (__file__, "run", "h = h * x[0, 0][tokens[t]]")


def test_an_index_past_the_end_raises_after_the_steps_before_it():
    def run(x, out):
        for t in range(len(x)):
            out[t] = x[t + 1]

    x, out = sequence(12), torch.zeros(12, 2, 3, dtype=torch.float64)
    with pytest.raises(IndexError):
        fuse(run)(x, out)
    assert torch.equal(out[:-1], x[1:]) and not out[-1].any()


def test_explain_gives_the_cause_and_does_not_warn():
    with warnings.catch_warnings(action="error"):
        text = explain(REFUSED[0].values[0], 0.01 * sequence(12))
    assert "test_refusals.py:" in text and "is not fused: its control flow depends on the data" in text


@pytest.mark.parametrize("target", [3, nn.Linear, None])
def test_what_cannot_be_called_is_refused(target):
    for function in (fuse, explain):
        with pytest.raises(DTypeError, match="needs a function"):
            function(target)
